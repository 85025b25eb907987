from slabloader.slabs._pool import Pool
from slabloader.slabs.pinning import Pinner

class PerProcessPool:
    by_pid: dict[int, Pool]
    def __init__(self, pinner: Pinner | None) -> None: ...
    def current(self) -> Pool: ...
