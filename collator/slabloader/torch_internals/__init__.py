"""Holds every private name of torch and multiprocessing that the collator and the loader rely on.

Each of torch's is found through lookup.py, and has a fallback beside its use.
"""

# ruff: noqa: F403
from slabloader.torch_internals.collation import *
from slabloader.torch_internals.dispatch import *
from slabloader.torch_internals.fetchers import *
from slabloader.torch_internals.iterators import *
from slabloader.torch_internals.lookup import *
from slabloader.torch_internals.modes import *
from slabloader.torch_internals.transport import *
from slabloader.torch_internals.workers import *
