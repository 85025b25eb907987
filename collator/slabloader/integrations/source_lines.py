"""Finds the line of the user's own code that led to a call."""

import os
import sys
from types import FrameType
from typing import Any

import torch

from slabloader.introspect.code import is_library_file

_OURS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_MOST_LINES = 4
_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def _is_library(file: str) -> bool:
    is_launcher = os.path.dirname(file) == os.path.dirname(sys.executable) != ""  # One such is `yolo`.
    return is_library_file(file) or is_launcher or file.startswith("<frozen ")


def calling_lines(loader: Any) -> tuple[list[str], bool]:
    """The user's lines, innermost first, and whether a framework that rebuilds loaders lies before the first.

    The loader's own methods are passed over. With no user's code on the stack, it is the nearest library's.
    """
    frame: FrameType | None = sys._getframe(1)
    lines, nearest, is_rebuilt = list[str](), "", False
    while frame is not None and len(lines) < _MOST_LINES:
        code = frame.f_code
        is_own_method = (
            not lines and code.co_name in ("__init__", "__iter__") and frame.f_locals.get("self") is loader
        )
        if not is_own_method and not code.co_filename.startswith(_OURS):
            line = f"{code.co_filename}:{frame.f_lineno}"
            if not _is_library(code.co_filename):
                lines.append(line)
            elif not lines:
                nearest = nearest or line
                is_rebuilt |= str(frame.f_globals.get("__name__")).partition(".")[0] in _REBUILDERS
        frame = frame.f_back
    return lines or [nearest or "<unknown>:0"], is_rebuilt


def short_source(source: str) -> str:
    """Also for text that has a path inside it."""
    try:
        return source.replace(os.getcwd().rstrip(os.sep) + os.sep, "", 1) if os.getcwd() != os.sep else source
    except OSError:  # The working directory is gone.
        return source
