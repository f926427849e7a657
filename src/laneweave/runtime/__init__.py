"""Errors, optional dependencies, progress, message formatting, worker pools and atomic writes."""
