from collections.abc import Callable, Container, Iterable
from typing import Any

class Mapping:
    address: int
    size: int
    retired: bool

class Lease:
    mapping: Mapping
    release_into: list[Lease] | None

class Pool:
    token: int
    pinner: Any
    wait_for_room: Callable[[int, bool], bool] | None
    sent: list[tuple[int, int, int]] | None
    bytes_in_flight: int
    handle: tuple[int, int, int]
    shared: bool
    usable_here: bool
    total_bytes: int
    def __init__(self, shared: bool, attach: tuple[int, int, int] | None = None) -> None: ...
    def close(self) -> None: ...
    def note_batch(self, size: int) -> None: ...
    def claim(self, references: Iterable[tuple[int, int, int]]) -> dict[tuple[int, int], Lease]: ...
    def read_claimed(
        self, claimed: dict[tuple[int, int], Lease], read: Callable[[Any], Any], payload: Any
    ) -> Any: ...
    def discard(self, references: Iterable[tuple[int, int, int]]) -> None: ...
    def reclaim(self, dead: int) -> None: ...
    def reclaim_from_dead(self, keep: Container[int]) -> None: ...
    def count(self, name: str, amount: int = 1) -> bool: ...
    def counts(self) -> dict[str, int]: ...
