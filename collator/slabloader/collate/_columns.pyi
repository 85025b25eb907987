from typing import Any

import torch

from slabloader.slabs._pool import Pool

def stack_natively(pool: Pool | None, tensors: Any) -> torch.Tensor | None: ...
