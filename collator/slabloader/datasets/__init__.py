"""Datasets that the loader reads at memory speed, and that processes share."""

from slabloader.datasets.arrays.convert import Convert
from slabloader.datasets.arrays.dataset import ArrayDataset
from slabloader.datasets.cache.shared_cache import SharedCache
from slabloader.datasets.cache.shared_list import SharedList
from slabloader.datasets.images.column import Images

__all__ = ["ArrayDataset", "Convert", "Images", "SharedCache", "SharedList"]
