"""Before its first use, a chain must give what the program's own transform gives, for pictures of noise.

That covers the arguments that this program uses, on this machine, and it needs no inputs for each step.
The engine has checked its own kernels. No global generator moves.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from slabloader.errors import is_from_a_handler
from slabloader.known.chain import Chain
from slabloader.known.draft import as_pillow
from slabloader.known.draws import Draws
from slabloader.known.plan import Declined
from slabloader.known.same import is_same_tensor

_SIZES = (37, 54), (61, 29), (40, 43)  # Pillow orders its passes by the shape, and a centre rounds to even.
_ENOUGH_VALUES = 100_000  # which the library makes in a few milliseconds
_MOST_REMEMBERED = 256

# The layouts of each chain that has passed, or the reason why it has not. Forked workers inherit this.
_verdicts: dict[Any, dict[int, bool] | str] = {}


def check(chain: Chain, transform: Callable[[Any], Any], size: tuple[int, int] | None) -> None:
    """Raises Declined. `size` is that of all the dataset's pictures, if they have one."""
    key = chain.key, size
    if (verdict := _verdicts.get(key)) is None:
        if len(_verdicts) >= _MOST_REMEMBERED:
            _verdicts.clear()
        verdict = _verdicts[key] = _objection(chain, transform, size) or chain.layouts
    if isinstance(verdict, str):
        raise Declined(verdict)
    chain.layouts = verdict


def _objection(chain: Chain, transform: Callable[[Any], Any], size: tuple[int, int] | None) -> str | None:
    noise, compared = np.random.default_rng(0), 0
    largest = max(max(move.whole, default=0) for move in chain.moves)
    sizes = [size] * len(_SIZES) if size else [*_SIZES, (largest + 5, largest + 18)]
    for seed, (height, width) in enumerate(sizes):
        if compared > _ENOUGH_VALUES or (compared and seed == len(_SIZES)):
            break
        picture = noise.integers(0, 256, (height, width, chain.channels), np.uint8)
        our_generator, their_generator = (torch.Generator().manual_seed(seed) for _ in range(2))
        draws = Draws(our_generator)
        try:
            drawn = chain.draw(draws, height, width)
            draws.give_up()
            if drawn is None:
                continue
            with _DrawingFrom(their_generator):
                theirs = transform(as_pillow(picture))
        except Exception as error:
            if is_from_a_handler(error):
                raise
            return f"its transform raises {type(error).__name__} in the self-check"
        finally:
            draws.give_up()
        chain.render([picture], drawn, (ours := chain.new_tensor(drawn, False)).data_ptr())
        draws_alike = draws.commit() and our_generator.get_state().equal(their_generator.get_state())
        if not (draws_alike and type(theirs) is chain.kind and is_same_tensor(ours, theirs)):
            return "its transform gives other pixels or draws than ours in the self-check"
        chain.learn_layout(drawn, theirs)
        compared += ours.numel()
    return None if compared else "its transform does not suit the size of the pictures"


class _DrawingFrom(TorchFunctionMode):
    """Redirects the draws of this thread alone. To save and restore the global generator would race."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.rand, torch.randint, torch.Tensor.uniform_):
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
