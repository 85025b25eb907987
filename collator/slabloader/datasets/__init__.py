"""Datasets that the loader reads at memory speed, and that processes share."""

from slabloader.datasets.arrays import ArrayDataset
from slabloader.datasets.convert import Convert

__all__ = ["ArrayDataset", "Convert"]
