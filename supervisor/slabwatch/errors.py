"""What both commands report in one line, with no traceback."""

import errno
import os
import re


class CommandError(Exception):
    """The message says what is wrong and what to do. A `__cause__` is shown with its traceback."""

    exit_code = 0  # 0 stands for the command's usual code of failure.


class CannotRun(CommandError):
    def __init__(self, program: str, code: int) -> None:
        self.errno, self.exit_code = code, 127 if code == errno.ENOENT else 126
        text = os.strerror(code)
        if os.path.isfile(program) and not os.access(program, os.X_OK):
            text = "it is not executable. Put its interpreter in front, such as `python`"
        elif code == errno.ENOENT and os.path.isfile(program):
            text = "the interpreter on its #! line was not found" if "/" in program else f"try ./{program}"
        elif code == errno.ENOENT and "=" in program.split(" ")[0]:
            text = "command not found. To set a variable, put `env` in front"
        elif code == errno.ENOENT and " " in program:
            text = "command not found. Give its words without quotes, or after `sh -c`"
        elif code == errno.ENOENT:
            text = "command not found"
        # A whole command in quotes, or a variable, may hold a secret, and this text goes into logs.
        shown = program if os.path.exists(program) else re.sub(r"(?s)([ =]).+", r"\1...", program)
        super().__init__(printable(f"cannot run {shown!r}: {text}"))


def printable(text: str) -> str:
    """Someone else's text on one line, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
