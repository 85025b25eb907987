"""The errors that slabloader raises, and how it adds to those of others."""

import contextlib
import signal
import traceback
from typing import Any, TypeVar

_Error = TypeVar("_Error", bound=BaseException)

HAS_HISTORY = (
    "Cowardly refusing to serialize non-leaf tensor which requires_grad: a gradient cannot flow back into a "
    "worker, so whatever made this tensor would not be trained. Compute it in the training step, or use "
    "num_workers=0. If no gradient is wanted, call detach() on it or use torch.no_grad()."
)


class _PublicError(RuntimeError):
    def __reduce__(self) -> tuple[Any, ...]:
        """With plain text, so that a stored pickle names nothing but the public class."""
        arguments = tuple(str(each) if isinstance(each, Verbatim) else each for each in self.args)
        return type(self), arguments, vars(self) or None


class CollateError(_PublicError):
    """The samples of a batch do not fit together. It is a RuntimeError that names the field and the sample.

    Where torch raises another type, such as KeyError, that type is kept and its message gains the field.
    """

    __module__ = "slabloader"


class WorkerError(_PublicError):
    """A worker died or stuck for good. It names the sample, the signal or exit code, and the Python stack."""

    __module__ = "slabloader"


class Refusal(ValueError):
    """The dataset is set up wrongly. That is no fault of one sample, so no policy for bad samples applies."""


class NestingError(CollateError, RecursionError):
    """A sample contains itself, or is nested too deeply. Torch raises RecursionError for that."""


class Verbatim(str):
    """Stays readable in an exception that shows the repr of its arguments, as KeyError does."""

    def __repr__(self) -> str:
        return str(self)


class _Reworded(Verbatim):
    """A message of ours. It remembers the arguments that it has replaced, but does not pickle them."""

    replaced: tuple[Any, ...]
    addition: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Verbatim, (str(self),)


def _in_place_of(replaced: tuple[Any, ...], message: str, addition: str) -> _Reworded:
    ours = _Reworded(message)
    ours.replaced, ours.addition = replaced, addition
    return ours


def collate_error(message: str, torchs_message: str) -> CollateError:
    """Over the same samples, torch raises a RuntimeError with `torchs_message`."""
    return CollateError(_in_place_of((torchs_message,), message, message))


def in_torchs_words(error: Exception) -> tuple[Exception, str]:
    """Takes our wording back out of an error of collation. Returns the error, and that wording."""
    if not error.args or type(ours := error.args[-1]) is not _Reworded:
        return error, ""
    if type(error) is CollateError:
        error = RuntimeError().with_traceback(error.__traceback__)
    error.args = ours.replaced
    return error, ours.addition


def add_note(error: _Error, text: str) -> _Error:
    """Adds text to an exception's traceback alone. Unlike its own method, this suits a frozen one too."""
    if text not in (notes := vars(error).get("__notes__", ())):
        error.__dict__["__notes__"] = [*notes, text]
    return error


def annotate(error: _Error, text: str) -> _Error:
    """Adds text to an exception's message, and keeps its type and attributes."""
    with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
        _add_to_message(error, text)
    return error if text in message_of(error) else add_note(error, text)


def _add_to_message(error: BaseException, text: str) -> None:
    before = error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}\n{text}\n"
    elif isinstance(error, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError):
        error.reason = f"{error.reason}\n{text}"
        error.args = (*before[:-1], error.reason)
    elif len(before) == 1 or (not before and _takes_any_arguments(error)):
        error.args = (_in_place_of(before, f"{message_of(error)}\n{text}".lstrip(), text),)
    elif _takes_any_arguments(error):
        error.args = (*before, _in_place_of(before, text, text))
    if text not in message_of(error):  # It has a __str__ of its own.
        error.args = before


def _takes_any_arguments(error: BaseException) -> bool:
    """Pickling and copying call the class with its `args`, so only then may there be one more."""
    owner = next(kind for kind in type(error).__mro__ if vars(kind).keys() & {"__init__", "__new__"})
    return owner.__module__ == "builtins" and not isinstance(error, OSError | SyntaxError)


def is_from_a_handler(error: BaseException) -> bool:
    """Whether a signal handler raised it, and not the code that was running. Then it is not ours to catch."""
    handlers = {
        _code_of(handler) for handler in map(signal.getsignal, signal.valid_signals()) if callable(handler)
    }
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for at, frame in enumerate(frames[1:], start=1):
        # One that has removed itself still shows by its argument, the frame that it interrupted.
        values = [
            part for value in frame.f_locals.values() for part in (value if type(value) is tuple else [value])
        ]
        if frame.f_code in handlers or any(value is outer for value in values for outer in frames[:at]):
            return True
    return False


def _code_of(handler: Any) -> object:
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
