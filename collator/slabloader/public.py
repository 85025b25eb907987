"""The names that the package exports. Importing them imports torch."""

from slabloader.collate.collator import Collator
from slabloader.collate.padding import Pad
from slabloader.datasets import ArrayDataset, Convert, Images, SharedCache, SharedList
from slabloader.errors import CollateError, WorkerError
from slabloader.integrations import register
from slabloader.integrations.install import install, uninstall
from slabloader.integrations.registry import report
from slabloader.loader.dataloader import DataLoader
from slabloader.loader.sampling.seeds import rng
from slabloader.moved import forward_old_names

register()
forward_old_names()
