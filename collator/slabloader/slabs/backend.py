"""Chooses between slabs and none. The portable path has no pool, so nothing that needs one is called."""

from typing import TYPE_CHECKING

from slabloader.slabs.pinning import Pinner
from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.slabs._field import allocate
    from slabloader.slabs._heirs import PoolFamily
    from slabloader.slabs._pool import Pool
    from slabloader.slabs.torch_workers import connect_worker
    from slabloader.slabs.transport import settle
else:
    Pool = PoolFamily = allocate = connect_worker = settle = None

__all__ = ["Pool", "PoolFamily", "allocate", "connect_worker", "new_family", "new_pool", "settle"]


def new_pool(shared: bool) -> "Pool | None":
    return Pool(shared) if NATIVE else None


def new_family(pinner: Pinner | None) -> "PoolFamily | None":
    return PoolFamily(pinner) if NATIVE else None
