"""Finds the line of the user's own code that led to a call."""

import os
import sys
from types import FrameType
from typing import Any

import torch

from slabloader.introspect.code import is_library_file

_OURS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def _is_library(file: str) -> bool:
    is_launcher = os.path.dirname(file) == os.path.dirname(sys.executable) != ""  # One such is `yolo`.
    return is_library_file(file) or is_launcher or file.startswith("<frozen ")


def calling_line(loader: Any) -> tuple[str, bool]:
    """The file and line, and whether a framework that rebuilds loaders lies between that line and here.

    The loader's own methods are passed over. With no user's code on the stack, it is the nearest library's.
    """
    frame: FrameType | None = sys._getframe(1)
    nearest, is_rebuilt = "", False
    while frame is not None:
        code = frame.f_code
        is_own_method = code.co_name in ("__init__", "__iter__") and frame.f_locals.get("self") is loader
        if not is_own_method and not code.co_filename.startswith(_OURS):
            line = f"{code.co_filename}:{frame.f_lineno}"
            if not _is_library(code.co_filename):
                return line, is_rebuilt
            nearest = nearest or line
            is_rebuilt |= str(frame.f_globals.get("__name__")).partition(".")[0] in _REBUILDERS
        frame = frame.f_back
    return nearest or "<unknown>:0", is_rebuilt
