"""Simulation of towns, of drives through them, and of detector errors."""
