"""Torchvision's way from an image to a tensor, under a dataset that we do not know.

A *run* is as many known steps of a Compose as follow each other, from an image to a tensor. It is one call
of the engine. The steps before and after it run themselves, and their own calls may be fast.
"""

import functools
import math
import random
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from slabloader.errors import is_from_a_handler
from slabloader.known import self_check
from slabloader.known.calls import CALLS, Call, Scope, call, current_scope, require_same, twin_of
from slabloader.known.chain import Chain
from slabloader.known.collation import name_of
from slabloader.known.draft import Draft, as_pillow
from slabloader.known.draws import Draws
from slabloader.known.pillow import MOST_COPIED, deferred, is_pillows, taken
from slabloader.known.plan import Declined
from slabloader.known.same import is_same
from slabloader.known.torchvision import TORCHVISION, numbers
from slabloader.pixels.backend import planes
from slabloader.pixels.deferred import Encoded
from slabloader.pixels.proof import Unproven, noise, once
from slabloader.torch_internals import active_mode, why_torch_is_not_plain

_V1 = "torchvision.transforms"
_FIRST_WAIT = 4  # calls; a Compose that is made for each sample must not pay for a plan
_CHANNELS = {"RGB": 3, "L": 1}


def _in_turn(steps: Sequence[Any], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


class _Run:
    """It holds known steps alone, so that it cannot keep a dataset alive."""

    def __init__(self, steps: Sequence[Any], start: int, stop: int, mode: str) -> None:
        self.start, self.stop, self.steps, self.mode = start, stop, steps[start:stop], mode
        draft = Draft(_CHANNELS[mode])
        for step in self.steps:
            draft.add(step)
        self.chain = Chain(draft)
        self_check.check(self.chain, functools.partial(_in_turn, self.steps), None)

    @classmethod
    def within(cls, steps: Sequence[Any], mode: str) -> "_Run | None":
        for start in range(len(steps)):
            draft, stop = Draft(_CHANNELS[mode]), 0
            for at in range(start, len(steps)):
                draft.add(steps[at])
                if draft.is_declined or draft.draw_box:  # Threads that load at once share Python's generator.
                    break
                stop = 0 if draft.is_pillow else at + 1
            if stop:
                return cls(steps, start, stop, mode)
        return None

    def holds(self, steps: Sequence[Any]) -> bool:
        now = steps[self.start : self.stop]
        is_same_steps = len(now) == len(self.steps) and all(
            a is b for a, b in zip(now, self.steps, strict=True)
        )
        return is_same_steps and self.chain.guard.holds()

    def render(self, scope: Scope, image: Any) -> tuple[Any, Any]:
        """The tensor. Or None, with nothing drawn, and the plan if its layout has yet to be learnt."""
        chain = self.chain
        draws = Draws(torch.default_generator if chain.draws else None)
        if not is_pillows(image):
            return None, None
        try:
            picture, (width, height) = deferred(scope, image, (self.mode,)), image.size
            drawn = None if why_torch_is_not_plain() else chain.draw(draws, height, width)
            most = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS
            if drawn is None or (
                most is not None and max(width * height, *map(math.prod, drawn.sizes)) > most
            ):
                return None, None
            if picture is None:
                if width * height > MOST_COPIED * max(map(math.prod, drawn.sizes)):
                    return None, None  # Pillow's own crop then spares us the copy of it all.
                picture = taken(scope, image, (self.mode,), 1)
            if (last := chain.layouts.get(drawn.history)) is not None:
                tensor, source = chain.new_tensor(drawn, last), picture.source()
                if not chain.render(
                    [source.use() if type(source) is Encoded else source], drawn, tensor.data_ptr(), last
                ):
                    chain.render([source.whole()], drawn, tensor.data_ptr(), last)
                if draws.commit():
                    return tensor if chain.kind is torch.Tensor else tensor.as_subclass(chain.kind), None
                drawn = None
        except Exception as error:
            if type(error) is not Declined and is_from_a_handler(error):
                raise
            return None, None
        return None, drawn


class _Planned:
    """What is known of one Compose. One that keeps changing is planned ever more rarely."""

    def __init__(self) -> None:
        self._run: _Run | None = None
        self._wait = self._next_wait = _FIRST_WAIT

    def run_for(self, scope: Scope, steps: Sequence[Any], image: Any) -> _Run | None:
        if self._run is not None and self._run.holds(steps):
            return self._run
        self._run, self._wait = None, self._wait - 1
        if self._wait <= 0:
            self._wait = self._next_wait = 8 * self._next_wait
            mode = "L" if isinstance(image, sys.modules["PIL.Image"].Image) and image.mode == "L" else "RGB"
            try:
                self._run = None if why_torch_is_not_plain() else scope.in_stock(_Run.within, steps, mode)
            except Exception as error:
                if is_from_a_handler(error):
                    raise
        return self._run


_planned: "weakref.WeakKeyDictionary[Any, _Planned]" = weakref.WeakKeyDictionary()


def _composing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def compose(self: Any, *inputs: Any, **keywords: Any) -> Any:
        scope, kind = current_scope(), type(self)
        is_plain = (
            kind.__module__.startswith(_V1) and type(self.transforms) in (list, tuple) and self.transforms
        )
        if scope is None or len(inputs) != 1 or keywords or not is_plain:
            return stock(self, *inputs, **keywords)
        (value,), steps, at = inputs, self.transforms, 0
        run = (_planned.get(self) or _planned.setdefault(self, _Planned())).run_for(scope, steps, value)
        while at < len(steps):
            # The program's own steps have run since, and may have changed anything.
            if run is not None and at == run.start and (not at or run.holds(steps)):
                value, at = _through(run, scope, value), run.stop
                continue
            step, before = steps[at], scope.hits
            value, at = step(value), at + 1
            scope.note(
                name_of(step), None if scope.hits > before else "it makes no call that slabloader knows"
            )
        return value

    return compose


def _through(run: _Run, scope: Scope, image: Any) -> Any:
    before = (torch.get_rng_state(), random.getstate()) if scope.calls.verifies else None
    tensor, drawn = scope.in_stock(run.render, scope, image)
    if tensor is None:
        tensor = _in_turn(run.steps, image)
        if drawn is not None:
            run.chain.learn_layout(drawn, tensor)
        return tensor
    scope.hits += 1
    for name, _ in run.chain.steps:
        scope.note(name, None)
    if before is not None:
        ours = tensor, torch.get_rng_state(), random.getstate()
        torch.set_rng_state(before[0])
        random.setstate(before[1])
        theirs = scope.in_stock(_in_turn, run.steps, twin_of(image)), torch.get_rng_state(), random.getstate()
        require_same(ours, theirs, f"run of {', '.join(name for name, _ in run.chain.steps)}", scope)
    return tensor


CALLS.append(Call(TORCHVISION, f"{_V1}.transforms", "Compose.__call__", _composing, None))
CALLS.append(Call(TORCHVISION, f"{_V1}.v2._container", "Compose.forward", _composing, None))


def _require_plain_torch() -> None:
    if reason := why_torch_is_not_plain() or (active_mode() and "forward-mode AD is active"):
        raise Declined(reason)


@once
def _levels(channels: int) -> tuple[Any, bool]:
    """What `to_tensor` makes of each byte, and whether its first axis then has the stride 1."""
    every_byte = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(channels, 2)
    theirs = sys.modules[f"{_V1}.functional"].to_tensor(as_pillow(every_byte))
    if theirs.dtype is not torch.float32 or theirs.stride() not in ((256, 16, 1), (1, 16, 1)):
        raise Unproven("it gives another kind of tensor than we expect")
    return theirs.numpy().reshape(channels, 256), theirs.stride(0) == 1


@call(TORCHVISION, f"{_V1}.functional", "to_tensor", "to_tensor")
def _to_tensor(scope: Scope, pic: Any) -> Any:
    _require_plain_torch()
    picture = taken(scope, pic, fewest=1)
    (width, height), found = picture.size, _levels(picture.channels)
    if isinstance(found, str) or 1 in picture.size:
        raise Declined(found if isinstance(found, str) else "its images are one pixel wide or tall")
    tensor = torch.empty_strided(
        (picture.channels, height, width), (1 if found[1] else height * width, width, 1)
    )
    picture.write(tensor.data_ptr(), found[0])
    return tensor


def _normalized(tensor: torch.Tensor, mean: Any, std: Any) -> torch.Tensor:
    channels, height, width = tensor.shape
    is_plain = (
        tensor.dtype is torch.float32 and tensor.is_cpu and not (tensor.requires_grad or tensor.is_neg())
    )
    if not is_plain or tensor.stride() != (height * width, width, 1) or not tensor.numel():
        raise Declined("its tensors are not contiguous ones of float32")
    means, deviations = (
        numbers(list(it) * (channels if len(it) == 1 else 1), channels) for it in (mean, std)
    )
    if min(map(abs, deviations)) < 1e-30:
        raise Declined("its `std` is zero")
    result = torch.empty(tensor.shape)
    planes.normalize(result.data_ptr(), tensor.data_ptr(), height * width, means, deviations)
    return result


@once
def _prove_normalizing() -> None:
    tensor, stock = torch.tensor(noise(3, 23, 31)) / 255, sys.modules[f"{_V1}._functional_tensor"].normalize
    for mean, std in (([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ([0.13], [0.31])):
        if not is_same(_normalized(tensor, mean, std), stock(tensor, mean, std)):
            raise Unproven("it gives other values than ours in the self-check")


@call(TORCHVISION, f"{_V1}._functional_tensor", "normalize", "normalize")
def _normalize(scope: Scope, tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    _require_plain_torch()
    if (
        type(tensor) is not torch.Tensor
        or tensor.ndim != 3
        or inplace
        or not {type(mean), type(std)} <= {list, tuple}
    ):
        raise Declined("it works in place, or does not get one image and two lists")
    if (reason := _prove_normalizing()) is not None:
        raise Declined(reason)
    return _normalized(tensor, mean, std)
