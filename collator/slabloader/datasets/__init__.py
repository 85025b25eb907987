"""Datasets that the loader reads at memory speed, and that processes share."""

from slabloader.datasets.arrays import ArrayDataset
from slabloader.datasets.cache import SharedCache
from slabloader.datasets.convert import Convert
from slabloader.datasets.images.column import Images
from slabloader.datasets.shared_list import SharedList

__all__ = ["ArrayDataset", "Convert", "Images", "SharedCache", "SharedList"]
