from collections.abc import Sequence
from typing import final

import numpy as np
from numpy.typing import NDArray

@final
class Twister:
    """A private generator that gives the numbers of torch's."""

    taken: int  # words drawn so far
    last: int  # the latest of them
    def __init__(self, is_fused: bool) -> None: ...
    def seed(self, seed: int) -> None: ...
    def load(self, state: NDArray[np.uint8]) -> None:
        """Goes on from what `torch.Generator.get_state` gave."""

    def uniform(self, low: float, high: float) -> float: ...

@final
class Planner:
    def __init__(self, moves: Sequence[tuple[str, tuple[int, ...], tuple[float, ...], str]]) -> None: ...
    def plan(
        self,
        random: Twister,
        height: int,
        width: int,
        sources: NDArray[np.int64],
        seeds: Sequence[int] | None = None,
        box: Sequence[int] | None = None,
    ) -> tuple[NDArray[np.int32], list[list[int]], int] | None:
        """Draws for each of `sources`, which all have this size. None if one is for the library to do.

        Returns the engine's plan for each stage, the size that each stage makes, and the last row's history.
        """
