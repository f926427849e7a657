"""Checks of one drive on its own: pose jumps, coordinate conventions and the time offset."""
