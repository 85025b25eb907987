"""Looks up torch's private names, which any release may rename, and says once which are missing.

All are looked up at import, so that the trainer knows what its workers will lack and can speak for them.
"""

import functools
import multiprocessing
import operator
import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from slabloader import messages

LOADER, UTILS = "utils.data.dataloader", "utils.data._utils"
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_WAY = "slabloader does the same in its own way"
NEEDED: set[str] = set()  # Each is a path below `torch`.
_missing: dict[str, list[str]] = {}  # The key is the consequence.


def look_up(path: str) -> Any:
    """Returns what is at this path below `torch` just now, or None."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


def private(path: str, consequence: str) -> Any:
    """Returns None if it is missing. `consequence` tells the user what the caller then does."""
    found = look_up(path)
    expect(path, found is not None, consequence)
    return found


def private_function(path: str, consequence: str, *arguments: Any, **keywords: Any) -> Any:
    """Returns None also if it no longer takes such arguments, which only a worker would find out."""
    found = look_up(path)
    try:
        found(*arguments, **keywords)
    except Exception:
        found = None
    expect(path, found is not None, consequence)
    return found


def expect(path: str, is_there: bool, consequence: str) -> bool:
    """Records a name that no path leads to, such as an instance's attribute."""
    NEEDED.add(path)
    if not is_there:
        _missing.setdefault(consequence, []).append(f"torch.{path}")
    return is_there


def is_torchs_own(function: Any) -> bool:
    """Goes by its code, since functools.wraps copies the names."""
    return str(getattr(getattr(function, "__code__", None), "co_filename", "")).startswith(TORCH_FOLDER)


# These are the globals of torch's worker module. A program that wraps get_worker_info gives that others.
WORKER_NAMES: dict[str, Any] = getattr(look_up(f"{UTILS}.worker"), "__dict__", None) or getattr(
    get_worker_info, "__globals__", {}
)


@functools.cache
def warn_of_missing_names() -> None:
    """Is silent in a worker, and in a spawned process that is importing the main module to become one."""
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if _missing and not is_starting and get_worker_info() is None:
        lines = (f"\n  Without {', '.join(paths)}, {consequence}." for consequence, paths in _missing.items())
        messages.warn(
            f"torch {torch.__version__} lacks private names that slabloader uses. It goes on without them, "
            f"and a newer slabloader may know this torch.{''.join(lines)}"
        )
