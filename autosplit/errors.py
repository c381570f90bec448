"""The error that carries a message for the user."""


class AutosplitError(Exception):
    """Bad input or an unusable machine. The message names the cause and the fix."""
