"""A fast, supervised data loader for PyTorch."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

__all__ = [
    "ArrayDataset",
    "CollateError",
    "Collator",
    "Convert",
    "DataLoader",
    "Images",
    "Pad",
    "SharedCache",
    "SharedList",
    "WorkerError",
    "install",
    "report",
    "rng",
    "uninstall",
]
__version__ = "0.3.0"

# These commands only start another. Torch would cost them seconds, and under OMP_PROC_BIND it would bind
# this process, and so the user's, to one core.
_words = [*sys.orig_argv[-len(sys.argv) :], "", ""]
_is_launcher = os.path.basename(_words[0]) == "slabloader" and _words[1] in ("run", "compare")

if TYPE_CHECKING or not _is_launcher:
    # First, since torch may have us join `slabloader run`, which must find none of our modules half imported.
    importlib.import_module("torch")

    from slabloader.public import *  # noqa: F403


def __getattr__(name: str) -> object:
    """`slabloader.huggingface` imports accelerate, so it is loaded on first use. In a launcher, all is."""
    if name == "huggingface":
        return importlib.import_module("slabloader.huggingface")
    if _is_launcher and name in __all__:
        return getattr(importlib.import_module("slabloader.public"), name)
    raise AttributeError(f"module 'slabloader' has no attribute {name!r}")
