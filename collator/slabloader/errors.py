"""The errors that slabloader raises, and how it adds to those of others."""

from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


class CollateError(RuntimeError):
    """The samples of a batch do not fit together."""

    __module__ = "slabloader"


class WorkerError(RuntimeError):
    """A worker died or stuck for good."""

    __module__ = "slabloader"


class NestingError(CollateError, RecursionError):
    """A sample contains itself, or is nested too deeply. Torch raises RecursionError for that."""


class _Verbatim(str):
    """Stays readable in an exception that shows the repr of its arguments, as KeyError does."""

    def __repr__(self) -> str:
        return str(self)


def annotate(error: _Error, text: str) -> _Error:
    """Adds text to an exception's message, and keeps its type and attributes."""
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}\n{text}\n"
    elif len(error.args) > 1:
        error.args = (*error.args, _Verbatim(text))
    else:
        before = error.args
        error.args = (_Verbatim(f"{message_of(error)}\n{text}".lstrip()),)
        if text not in message_of(error):
            error.args = before
    if text not in message_of(error):  # it has a __str__ of its own
        error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), text]
    return error


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
