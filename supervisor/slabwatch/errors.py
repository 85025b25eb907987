"""What the `slabwatch` command reports in one line, with no traceback."""


class CommandError(Exception):
    """The message says what is wrong and what to do."""


def printable(text: str) -> str:
    """Someone else's text on one line, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
