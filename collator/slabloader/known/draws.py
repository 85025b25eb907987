"""Torch's random numbers, drawn in C.

They come from a private copy of the global generator. `commit` then has torch draw as many for real, and
compares. So the global generator is never set back, and what another thread has drawn meanwhile is never
used twice: the commit fails, and the library draws for itself. Until the commit, giving up costs nothing.
"""

import functools
import random
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from slabloader.known.backend import Twister
from slabloader.known.plan import Declined

_Result = TypeVar("_Result")
_PROBES = 48  # A quarter of all uniform numbers tell one rounding from two.
_INT32_BITS = 0x7FFFFFFF  # what `random_` keeps of a word


class Draws:
    """With no generator, whoever plans gives a seed for each row, and there is nothing to commit."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self.twister, self._generator = Twister(_is_fused()), generator
        self._python: Any = None
        if generator is not None:
            self.twister.load(generator.get_state().numpy())

    def in_python(self, draw: Callable[..., _Result], *arguments: Any) -> _Result:
        """Those are drawn for real, by the library's own code."""
        before = self._python[0] if self._python else random.getstate()
        try:
            return draw(*arguments)
        finally:
            self._python = before, random.getstate()

    def commit(self) -> bool:
        twister = self.twister
        if self._generator is None or not twister.taken:
            return True
        words = torch.empty(twister.taken, dtype=torch.int32).random_(generator=self._generator)
        return bool(words.numpy()[-1] == twister.last & _INT32_BITS)

    def give_up(self) -> None:
        """Python's generator is not set back over what another thread has drawn since."""
        if self._python is not None and random.getstate() == self._python[1]:
            random.setstate(self._python[0])


@functools.cache
def _is_fused() -> bool:
    """It depends on the kernels that torch has chosen for this processor."""
    generator, number = torch.Generator().manual_seed(1), torch.empty(1, dtype=torch.float32, device="cpu")
    number.uniform_(generator=generator)  # so that the copy starts in the middle of a block
    state = generator.get_state().numpy()
    theirs = [number.uniform_(0.08, 0.9, generator=generator).item() for _ in range(_PROBES)]
    for is_fused in (True, False):
        twister = Twister(is_fused)
        try:
            twister.load(state)
        except ValueError:
            break
        if theirs == [twister.uniform(0.08, 0.9) for _ in theirs]:
            return is_fused
    raise Declined(f"torch {torch.__version__} draws other random numbers than we expect")
