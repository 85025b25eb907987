"""The random numbers of columns that augment.

Each read of such a column takes one *key* from torch's global generator, and all its choices follow from that
key. A gather takes a batch's keys at once, and must get those that the samples would have taken one by one.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray

Keys = NDArray[np.int64]

# These are SplitMix64's constants. Stored states rely on the crops that they give.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]


class Sample:
    """Whose random numbers are being drawn.

    `torch_seed` is given where samples share the global generators. Keys then come from a private one.
    """

    __slots__ = ("generator", "key", "position", "torch_generator", "torch_seed")

    def __init__(self, key: int, position: int, torch_seed: int | None = None) -> None:
        self.key, self.position, self.torch_seed = key, position, torch_seed
        self.generator: np.random.Generator | None = None
        self.torch_generator: torch.Generator | None = None


current_sample: ContextVar[Sample | None] = ContextVar("current_sample", default=None)


def draw_keys(*shape: int) -> Keys:
    """Torch fills a tensor in order, so one call equals several smaller ones."""
    return torch.empty(shape, dtype=torch.int64, device="cpu").random_(generator=_generator()).numpy()


def _generator() -> torch.Generator:
    sample = current_sample.get()
    if sample is None or sample.torch_seed is None:
        return torch.default_generator
    if sample.torch_generator is None:
        sample.torch_generator = torch.Generator().manual_seed(sample.torch_seed)
    return sample.torch_generator


@contextlib.contextmanager
def keys_for_batch(rows: int, columns: int, seed_of: Callable[[int], int] | None) -> Iterator[Keys]:
    """If the block fails they count as not drawn, since the batch is then read sample by sample."""
    if seed_of is not None:
        own, keys = torch.Generator(), torch.empty((rows, columns), dtype=torch.int64, device="cpu")
        for row, keys_of_row in enumerate(keys.unbind()):
            keys_of_row.random_(generator=own.manual_seed(seed_of(row)))
        yield keys.numpy()
        return
    before = (generator := _generator()).get_state()
    try:
        yield draw_keys(rows, columns)
    except Exception:
        generator.set_state(before)
        raise


def uniforms(keys: Keys, count: int) -> NDArray[np.float64]:
    """For each key a row of numbers in [0, 1), by SplitMix64."""
    words = keys.astype(np.uint64)[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _STEP
    for shift, factor in _ROUNDS:
        words ^= words >> shift
        words *= factor
    return np.asarray(((words ^ words >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53)
