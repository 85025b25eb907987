"""Tells a loader that evaluates or predicts from one that trains.

Row i of a prediction is taken to belong to sample i. To skip or replace a bad sample there would give wrong
results, so an `on_error` that was given for all loaders is left out for such a loader.
"""

import inspect
import sys
import traceback
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

_MOST_WRAPPERS = 8
# These turn gradients off only inside each step, after iter() has been called.
_EVALUATION_LOOPS = {("transformers.trainer", "evaluation_loop"), ("transformers.trainer", "prediction_loop")}


def why_it_evaluates(loader: Any) -> str | None:
    """The loader's iter() is being called. Returns None if it may be for training."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _EVALUATION_LOOPS:
            return "the Trainer evaluates or predicts with this loader"
    if not torch.is_grad_enabled() and not shuffles(loader):
        return "this loader reads in order, with gradients off"
    return None


def shuffles(holder: Any) -> bool:
    """Frameworks wrap samplers, and name the inner one as a loader does. In doubt, it does not shuffle."""
    for _ in range(_MOST_WRAPPERS):
        inner = inspect.getattr_static(holder, "batch_sampler", None)
        if (holder := inspect.getattr_static(holder, "sampler", None) if inner is None else inner) is None:
            break
        is_random = isinstance(holder, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        if is_random or inspect.getattr_static(holder, "shuffle", None) is True:
            return True
    return False
