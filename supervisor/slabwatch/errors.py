"""What the `slabwatch` command reports in one line, with no traceback."""


class Refusal(Exception):
    """The message says what is wrong and what to do."""
