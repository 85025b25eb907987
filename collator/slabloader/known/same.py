"""Whether a program could tell our result from the library's. The self-checks and `verify` ask here."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from slabloader.errors import Refusal, is_from_a_handler
from slabloader.known.plan import Declined

_MOST_REMEMBERED = 1024
_verdicts: dict[Any, bool] = {}  # Forked workers inherit them.


def is_same_tensor(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """In every bit, whatever the strides."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    return np.array_equal(_bytes_of(ours), _bytes_of(theirs))


def _bytes_of(tensor: torch.Tensor) -> Any:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.as_subclass(torch.Tensor))
    return dense.view(-1).view(torch.uint8).numpy()


def is_same(ours: Any, theirs: Any) -> bool:
    """Types, strides and the order of keys count. Of any other object, only the library's code made both."""
    if type(ours) is not type(theirs):
        return False
    if type(ours).__module__ == "PIL.Image":
        return bool(ours == theirs)
    if isinstance(ours, torch.Tensor) and ours.layout is torch.strided and ours.is_cpu and not ours.is_nested:
        return is_same_tensor(ours.detach(), theirs.detach()) and (
            ours.stride() == theirs.stride() or not ours.numel()
        )
    if isinstance(ours, np.ndarray | np.generic) and not ours.dtype.hasobject:
        mine, other = ((it.dtype, it.shape, it.flags.writeable, it.tobytes()) for it in (ours, theirs))
        return mine == other
    if isinstance(ours, Mapping):
        return list(ours) == list(theirs) and all(is_same(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple):
        if set(map(type, ours)) == {int} == set(map(type, theirs)):
            return bool(ours == theirs)
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    return repr(ours) == repr(theirs) if isinstance(ours, int | float | str) else True


def confirm(kind: Any, agrees: Callable[[], bool], what: str, always: bool) -> None:
    """Asks once in a process for each kind of batch, and raises Declined. With `always`, raises Refusal."""
    if always or (verdict := _verdicts.get(kind)) is None:
        try:
            verdict = agrees()
        except Exception as error:
            if is_from_a_handler(error):
                raise
            verdict = False
        if len(_verdicts) >= _MOST_REMEMBERED:
            _verdicts.clear()
        _verdicts[kind] = verdict
    if verdict:
        return
    if always:
        raise Refusal(
            f"The fast way to make a batch differs from that of {what}. Load with fast_samples=False, or "
            "--fast-samples off, and please report this."
        )
    raise Declined("it gave another batch than ours in the self-check")
