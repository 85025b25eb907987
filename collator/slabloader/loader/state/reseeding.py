"""Whether the program has seeded a global generator since load_state_dict, or only drawn from it.

A seed is the program's choice, and stays. Draws, as for a model's weights, are overridden by the state.
"""

import random

import numpy as np
import torch

from slabloader.loader.sampling.randomness import Generators, Snapshot

_MOST_DRAWN = 1 << 24  # Bytes of output. A generator that has moved further counts as seeded.
_COMPARED = 16


def reseeded(before: Snapshot, now: Snapshot) -> set[str]:
    return {name for name, then in before.items() if then != now[name] and _is_seeded(name, then, now[name])}


def _is_seeded(name: str, before: bytes, now: bytes) -> bool:
    if name != "torch":  # These keep no seed, so the question is whether one state leads to the other.
        return _output(name, now, _COMPARED) not in _output(name, before, _MOST_DRAWN)
    copies = Generators({"before": torch.Generator(), "now": torch.Generator()})
    copies.restore({"before": before, "now": now})
    seed = copies.own["now"].initial_seed()
    is_fresh = torch.equal(copies.own["now"].get_state(), torch.Generator().manual_seed(seed).get_state())
    return bool(is_fresh or seed != copies.own["before"].initial_seed())


def _output(name: str, state: bytes, size: int) -> bytes:
    if name == "numpy" and not state.startswith(b"M"):
        return bytes(size)  # With another bit generator, nothing can be told.
    copy = random.Random() if name == "python" else np.random.RandomState()
    Generators({"copy": copy}).restore({"copy": state})
    return copy.randbytes(size) if isinstance(copy, random.Random) else copy.bytes(size)
