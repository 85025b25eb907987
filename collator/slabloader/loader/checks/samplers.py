"""A DistributedSampler shuffles by its seed and its epoch, so without set_epoch each epoch has one order.

The rule: both numbers have never changed, and a third pass begins after two whole ones. One pass proves
nothing, since a program may count or measure its samples before it calls set_epoch(0).
"""

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from slabloader.introspect.stored import attributes_of, member
from slabloader.loader.checks.base import Beginning, Check
from slabloader.loader.config import Config


class UnchangedOrder(Check):
    def __init__(self) -> None:
        self._orders, self._whole_epochs = set[tuple[int, int]](), 0

    def begin(self, config: Config, beginning: Beginning) -> str | None:
        is_batched = type(beginning.sampler) is BatchSampler
        sampler = beginning.sampler.sampler if is_batched else beginning.sampler
        # A subclass with its own __iter__ may shuffle by anything.
        if member(type(sampler), "__iter__") is not DistributedSampler.__iter__ or len(self._orders) > 1:
            return None
        settings = attributes_of(sampler)
        self._orders.add((int(settings["seed"]), int(settings["epoch"])))
        self._whole_epochs += beginning.follows_a_whole_epoch
        # The order of an evaluation does not matter, and many leave shuffle at its default of True.
        if not (settings["shuffle"] and torch.is_grad_enabled()):
            self._whole_epochs = 0
        if len(self._orders) > 1 or self._whole_epochs < 2:
            return None
        return (
            "This loader's DistributedSampler shuffles, but its epoch has never changed. So every epoch has "
            "the same order, and each rank always gets the same samples. Call sampler.set_epoch(epoch) "
            "before each epoch, or pass shuffle=False if the order does not matter."
        )
