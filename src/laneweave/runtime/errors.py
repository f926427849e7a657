"""The exception for errors that the user can fix."""


class InputError(ValueError):
    """Invalid input. The message names the file and record where known, the cause, and the remedy."""
