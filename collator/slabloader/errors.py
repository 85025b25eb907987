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
    before = error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}\n{text}\n"
    elif isinstance(error, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError):
        error.reason = f"{error.reason}\n{text}"
        error.args = (*before[:-1], error.reason)
    elif len(before) == 1 or (not before and _takes_any_arguments(error)):
        error.args = (_Verbatim(f"{message_of(error)}\n{text}".lstrip()),)
    elif _takes_any_arguments(error):
        error.args = (*before, _Verbatim(text))
    if text not in message_of(error):  # it has a __str__ or a constructor of its own
        error.args = before
        error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), text]
    return error


def _takes_any_arguments(error: BaseException) -> bool:
    """Pickling and copying call the class with its `args`, so only then may there be one more."""
    owner = next(kind for kind in type(error).__mro__ if "__init__" in vars(kind))
    return owner.__module__ == "builtins" and not isinstance(error, OSError | SyntaxError)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
