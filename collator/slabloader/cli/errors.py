"""The two ways in which a command fails."""

from slabwatch.errors import CommandError


class BadInput(CommandError):
    """The user's arguments, files or code cannot be used."""

    exit_code = 2


class CheckFailed(CommandError):
    """The command ran, and found something wrong."""

    exit_code = 1
