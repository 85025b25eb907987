"""How an exception says which sample it is about, and how it crosses processes with its type."""

import bdb
import contextlib
import pickle
import reprlib
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from slabloader.errors import (
    Refusal,
    Verbatim,
    add_note,
    annotate,
    in_torchs_words,
    is_from_a_handler,
    message_of,
)
from slabloader.known.pictures import path_of
from slabloader.loader.config import Config

Frozen = tuple[bytes, str, str, str]  # It has an error's pickle, type and message, and what to add to that.

_SIMPLE_TYPES = (ValueError, RuntimeError, OSError, KeyError, IndexError, TypeError, EOFError, AssertionError)

_NO_INPUT = (
    " A worker has no standard input, so breakpoint() and input() end at once. Debug with num_workers=0, or "
    'with pdb.Pdb(stdin=open("/dev/tty"), stdout=sys.stdout).'
)

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = 16
_brief.maxstring = _brief.maxother = 200


def describe(config: Config, index: Any) -> str | None:
    """Returns what the dataset's own describe(index) says, or else the path of a known dataset's file."""
    if config.is_stream:
        return None
    is_unchanged = config.is_installed and config.on_error == "raise"  # There the name may mean anything.
    try:
        method = None if is_unchanged else getattr(config.dataset, "describe", None)
        description = path_of(config.dataset, index) if method is None else method(index)
        return None if description is None else str(description)
    except Exception as error:  # It may fail as the sample did.
        if get_worker_info() is None and is_from_a_handler(error):
            raise
        return None


def describe_within(seconds: float, config: Config, index: Any) -> str | None:
    """To describe a sample that hung its worker may touch the same stuck file, so this gives up in time."""
    found: list[str | None] = []
    thread = threading.Thread(target=lambda: found.append(describe(config, index)), daemon=True)
    thread.start()
    thread.join(seconds)
    return found[0] if found else None


def name_sample(config: Config, index: Any, description: str | None) -> str:
    if config.is_stream:
        return f"sample {index} of the stream"
    return f"sample {_brief.repr(index)}" + (f" ({description})" if description else "")


def name_batch(config: Config, indices: Any) -> str:
    if config.is_stream:
        return "a batch of the stream"
    if not config.batched:
        return name_sample(config, indices, None)
    if isinstance(indices, memoryview | range):
        indices = list(indices[: _brief.maxlist + 1])
    return f"the batch of samples {_brief.repr(indices)}"


def name_process(config: Config, worker: int | None) -> str:
    process = "the main process" if worker is None else f"DataLoader worker process {worker}"
    return process if config.log_rank is None else f"{process} of rank {config.log_rank}"


def whereabouts(error: Exception, config: Config, worker: int | None, doing: str) -> str:
    """Returns what to add to its message. A worker adds the traceback too, which cannot be pickled."""
    text = _caught(error, config, worker, doing)
    return text if worker is None else f"{text}\n{original_traceback(error)}"


def _caught(error: Exception, config: Config, worker: int | None, doing: str) -> str:
    has_no_line = type(error) is EOFError and "reading a line" in message_of(error)
    wants_input = has_no_line or isinstance(error, bdb.BdbQuit)
    advice = _NO_INPUT if wants_input and worker is not None else ""
    return f"Caught {type(error).__name__} in {name_process(config, worker)}, while {doing}.{advice}"


def raised_here(error: Exception, config: Config, doing: str) -> Exception:
    """Returns what the program gets for an error in the trainer. Under install() it only gains a note."""
    if not config.is_installed:
        return annotate(error, _caught(error, config, None, doing))
    return add_note(*_as_under_torch(error, config, None, doing))


def raised_in_worker(error: Exception, config: Config, worker: int, doing: str) -> Frozen:
    """Under install(), it is built anew from a message, as torch builds it, and gains a note."""
    if not config.is_installed or not _picklable(type(error)):
        return freeze(error, whereabouts(error, config, worker, doing))
    error, note = _as_under_torch(error, config, worker, doing)
    kind = type(error)
    message = f"Caught {kind.__name__} in DataLoader worker process {worker}.\n{original_traceback(error)}\n"
    return pickle.dumps(_Call(as_torch_raises, kind, message, note)), kind.__name__, message, ""


def _as_under_torch(
    error: Exception, config: Config, worker: int | None, doing: str
) -> tuple[Exception, str]:
    """Returns the error that torch would have caught, and all that we have to say about it."""
    is_our_collator = config.batched and config.recipe.fn is None and not config.has_collator
    error, ours = in_torchs_words(error) if is_our_collator and doing.startswith("collating") else (error, "")
    return error, f"{ours}\n{_caught(error, config, worker, doing)}".lstrip()


def as_torch_raises(kind: Any, message: str, note: str) -> Exception:
    """A program's `except` clauses rely on which type this gives, so it follows torch's rules."""
    error: Exception
    if kind is not KeyError and getattr(kind, "message", None):
        try:
            error = kind(message=message)
        except Exception as refusal:
            error = refusal.with_traceback(None)
    else:
        try:
            error = kind(Verbatim(message) if kind is KeyError else message)
        except Exception:
            error = RuntimeError(message)
    return add_note(error, note)


def is_no_bad_sample(error: BaseException | None) -> bool:
    """Whether a debugger has quit, or the dataset was refused. That is no fault of the sample's."""
    return isinstance(error, bdb.BdbQuit | Refusal)


def original_traceback(error: Exception) -> str:
    return "Original " + "".join(traceback.format_exception(error)).rstrip()


def summary(error: BaseException) -> str:
    message = message_of(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _picklable(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _rebuilt(kind: type[Exception], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)  # Its __init__ may take other arguments than it stores.
    error.args = arguments
    vars(error).update(attributes)
    return error


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _forms(error: Exception, message: str) -> Iterator[object]:
    yield error
    # An attribute becomes None and is not dropped, since a __getattr__ may need it, as HTTPError's does.
    attributes = {name: value if _picklable(value) else None for name, value in vars(error).items()}
    yield _Call(_rebuilt, type(error), error.args, attributes)
    for kind in type(error).__mro__:
        if issubclass(kind, Exception):
            text = message if kind is type(error) else f"{type(error).__name__}: {message}"
            yield _Call(_rebuilt, kind, annotate(Exception(), text).args, attributes)


def _is_simple(error: Exception) -> bool:
    return type(error) in _SIMPLE_TYPES and not vars(error) and [*map(type, error.args)] == [str]


def freeze(error: Exception, addition: str = "") -> Frozen:
    """Pickles the closest likeness that loads again with its message. It holds no frames."""
    message = message_of(error)
    if _is_simple(error):  # Most are, and the trials below would cost more than a good sample does.
        return pickle.dumps(error), type(error).__name__, message, addition
    for form in _forms(error, message):
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(form)
            copy = pickle.loads(pickled)
            kept = message_of(copy)
            if isinstance(copy, Exception) and (kept == message or (form is not error and message in kept)):
                return pickled, type(error).__name__, message, addition
    return b"", type(error).__name__, message, addition


def thaw(frozen: Frozen) -> Exception:
    pickled, kind, message, addition = frozen
    try:
        error: Exception = pickle.loads(pickled)
    except Exception as failure:  # Its class may exist in the worker alone.
        if is_from_a_handler(failure):
            raise
        error = RuntimeError(f"{kind}: {message}")
    return annotate(error, addition) if addition else error
