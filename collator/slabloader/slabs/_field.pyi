from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from slabloader.slabs._pool import Lease, Pool

CAN_GROW: bool
SMALL_BYTES: int
DTYPES: frozenset[torch.dtype]

class Field:
    address: int
    nbytes: int
    shape: tuple[int, ...]
    lease: Lease | None
    code: int
    def keep_rows(self, rows: int) -> None: ...
    def array(self) -> NDArray[Any]: ...
    def tensor(self) -> torch.Tensor: ...
    def travel(self, pool: Pool | None) -> tuple[int, tuple[int, ...], Any]: ...

def copy_of_tensor(pool: Pool | None, tensor: torch.Tensor) -> Field: ...
def received_tensor(code: int, shape: tuple[int, ...], source: Any) -> torch.Tensor: ...
def allocate(pool: Pool | None, shape: Sequence[int], dtype: torch.dtype) -> Field: ...
def received(code: int, shape: tuple[int, ...], source: Any) -> Field: ...
