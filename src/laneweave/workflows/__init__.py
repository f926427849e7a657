"""Workflows from files to files: the public functions behind the commands."""
