"""The two ways in which a command fails. A `__cause__` is shown with its traceback."""


class BadInput(Exception):
    """The user's arguments, files or code cannot be used."""


class CheckFailed(Exception):
    """The command ran, and found something wrong."""
