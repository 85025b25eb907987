from slabloader.slabs._pool import Pool
from slabloader.slabs.pinning import Pinner

class PoolFamily:
    pools: dict[int, Pool]
    def __init__(self, pinner: Pinner | None) -> None: ...
    def own(self) -> Pool: ...
