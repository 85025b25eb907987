"""A fast, supervised data loader for PyTorch."""

from slabloader.collate.collator import Collator
from slabloader.collate.padding import Pad
from slabloader.datasets import ArrayDataset, Convert, SharedCache, SharedList
from slabloader.errors import CollateError, WorkerError
from slabloader.loader.dataloader import DataLoader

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
]
