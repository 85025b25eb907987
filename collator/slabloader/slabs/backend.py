"""Chooses between slabs and none. The portable path has no pool, so nothing that needs one is called."""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.slabs._field import CAN_GROW, DTYPES, SMALL_BYTES, allocate
    from slabloader.slabs._per_process import PerProcessPool
    from slabloader.slabs._pool import Pool
    from slabloader.slabs.torch_workers import connect_worker
    from slabloader.slabs.transport import LENT, copy_to_slabs
else:
    CAN_GROW = False
    DTYPES = SMALL_BYTES = LENT = Pool = PerProcessPool = allocate = connect_worker = copy_to_slabs = None

__all__ = [
    "CAN_GROW",
    "DTYPES",
    "LENT",
    "SMALL_BYTES",
    "PerProcessPool",
    "Pool",
    "allocate",
    "connect_worker",
    "copy_to_slabs",
    "new_pool",
]


def new_pool(shared: bool) -> "Pool | None":
    return Pool(shared) if NATIVE else None
