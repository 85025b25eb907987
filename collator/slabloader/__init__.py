"""A fast, supervised data loader for PyTorch."""

import importlib

from slabloader import integrations
from slabloader.collate.collator import Collator
from slabloader.collate.padding import Pad
from slabloader.datasets import ArrayDataset, Convert, SharedCache, SharedList
from slabloader.errors import CollateError, WorkerError
from slabloader.integrations.install import install, uninstall
from slabloader.integrations.registry import report
from slabloader.loader.dataloader import DataLoader
from slabloader.loader.sampling.seeds import rng

__all__ = [
    "ArrayDataset",
    "CollateError",
    "Collator",
    "Convert",
    "DataLoader",
    "Pad",
    "SharedCache",
    "SharedList",
    "WorkerError",
    "install",
    "report",
    "rng",
    "uninstall",
]
__version__ = "0.1.0"

integrations.register()


def __getattr__(name: str) -> object:
    """`slabloader.huggingface` imports accelerate, so it is loaded on first use."""
    if name == "huggingface":
        return importlib.import_module("slabloader.huggingface")
    raise AttributeError(f"module 'slabloader' has no attribute {name!r}")
