"""Turns a transform into moves, which say where pixels go, and a table, which says what they become.

The engine renders at most one resize and one kind of padding at a time. That is a *stage*. The usual chains
need one, and any other order of steps is cut into several.
"""

import dataclasses
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from slabloader import pixels
from slabloader.errors import is_from_a_handler
from slabloader.known.guard import Guard, Kernels, code_of
from slabloader.known.plan import Declined, Step
from slabloader.known.registry import STEPS
from slabloader.torch_internals import global_module_hooks

ROWS, COLUMNS = 0, 1  # the axes
_LONGEST_SIDE = 1 << 20  # as in draws.c

Padding = tuple[str, tuple[int, ...]]  # a mode of numpy.pad, and a byte for each channel
# Takes the source's height and width, and gives a box and the number of a resizer.
DrawBox = Callable[[int, int], tuple[Sequence[int], int]]


class Move(NamedTuple):
    """See `move_kind` in draws.h."""

    kind: str
    whole: tuple[int, ...] = ()
    real: tuple[float, ...] = ()
    pads: str = "never"


@dataclasses.dataclass
class Stage:
    resizers: tuple[Any, ...] = ()  # several, if the step chooses one for each sample
    padding: Padding | None = None
    is_whole: bool = True  # Nothing has been cropped or padded, since the start or since the resize.


class Draft:
    """A chain while its steps are being added. An entry of the registry calls the methods below `add`."""

    def __init__(self, channels: int) -> None:
        self.channels, self.guard = channels, Guard()
        self.steps: list[Step] = []
        # The code and the arguments of each step. A library may refuse some that make no difference to us.
        self.calls: list[tuple[Any, ...]] = []
        self.moves: list[Move] = []
        self.stages = [Stage()]
        self.draw_box: DrawBox | None = None
        self._bytes = np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16), (channels, 1, 1))
        # A picture that holds every byte in each channel. It goes through the library's own conversions.
        self.values: Any = as_pillow(self._bytes.transpose(1, 2, 0))

    @property
    def is_pillow(self) -> bool:
        return not isinstance(self.values, torch.Tensor)

    @property
    def has_bytes(self) -> bool:
        """Whether no step has changed a value so far."""
        if self.is_pillow:
            return True
        return self.values.dtype is torch.uint8 and np.array_equal(self.values.numpy(), self._bytes)

    @property
    def is_declined(self) -> bool:
        return any(reason for _, reason in self.steps)

    def add(self, step: Any) -> None:
        """Notes the step, or the steps inside it, each with the reason if it is declined."""
        name, before = type(step).__name__, len(self.steps)
        try:
            if (found := STEPS.find(type(step))) is None:
                name = step.__name__ if type(step) is types.FunctionType else name
                raise Declined("it is not a step that slabloader fuses")
            library, entry = found
            library.require_known_version()
            entry(step, self)
            self.steps += [(name, None)] * (len(self.steps) == before)
        except Declined as reason:
            self.steps.append((name, str(reason)))

    def read(self, step: Any, kernels: Kernels, but: str | None = None) -> dict[str, Any]:
        """The step's arguments, once it is sure that calling it runs its library's code and nothing else."""
        self.guard.arguments(step, but)
        codes = [code_of(type(step), "__call__", kernels)]
        if isinstance(step, torch.nn.Module):
            codes.append(code_of(type(step), "forward", kernels))
            for hooks in global_module_hooks():
                self.guard.contents(hooks)
                if hooks:
                    raise Declined("a hook is registered for all modules")
        for code in codes:
            self.guard.include(code)
        arguments = self.guard.state(step)
        self.calls.append((*codes, *(_text_of(value) for name, value in arguments.items() if name != but)))
        return arguments

    def convert(self, step: Callable[[Any], Any]) -> None:
        """For a step that gives each value a new one, which follows from that value and its channel alone."""
        if self.is_declined:  # Then we do not know what it would be given.
            return
        was_pillow = self.is_pillow
        try:
            self.values = step(self.values)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            raise Declined(f"it raises {type(error).__name__} for these pictures") from None
        if not self.is_pillow and self.values.shape != self._bytes.shape:
            raise Declined("it changes the number of channels")
        if was_pillow and not self.is_pillow:
            self.moves.append(Move("to_tensor"))

    def flip(self, axis: int, probability: float) -> None:
        self.moves.append(Move("flip", (axis,), (probability,)))

    def pad(self, sides: Sequence[int], padding: Padding) -> None:
        """`sides` are the top, the bottom, the left and the right."""
        if self._in_bytes(padding) is None:
            raise Declined("it pads a converted tensor with a value that no pixel can have")
        if not self.stages[-1].is_whole:
            self.end_stage()
        self._crop(Move("pad", sizes(sides, 0)), padding)

    def center_crop(self, size: Sequence[int]) -> None:
        self._crop(Move("center_crop", sizes(size)), ("constant", (0,) * self.channels))

    def random_crop(self, size: Sequence[int], if_needed: Padding | None, always_draws: bool) -> None:
        self._crop(Move("random_crop", (*sizes(size), if_needed is not None, always_draws)), if_needed)

    def random_box(self, scale: Sequence[float], log_ratio: Sequence[float], ratio: Sequence[float]) -> None:
        self._crop(Move("random_box", real=(*scale, *log_ratio, min(ratio), max(ratio))), None)

    def box_from_python(self, draw_box: DrawBox) -> None:
        if self.moves:
            raise Declined("it draws in Python, and is not the first step")
        self.draw_box = draw_box
        self._crop(Move("given_box"), None)

    def resize(self, size: Sequence[int], most: int | None, filters: Sequence[Any]) -> None:
        """One number is the shorter side. A tensor is resized by torch, and a picture by Pillow."""
        if not self.has_bytes:
            raise Declined("it resizes a tensor whose values are no longer the picture's bytes")
        if unknown := set(filters) - {"bilinear", "bicubic"}:
            raise Declined(f"its interpolation is {unknown.pop()}, and not bilinear or bicubic")
        try:
            resizers = [pixels.resizer(name, "pillow" if self.is_pillow else "torch") for name in filters]
        except pixels.Unproven as reason:
            raise Declined(str(reason)) from None
        if self.stages[-1].resizers:
            self.end_stage()
        self.stages[-1].resizers, self.stages[-1].is_whole = tuple(resizers), True
        if len(size) == 1:
            self.moves.append(Move("resize_short", (*sizes(size), *sizes([most or 0], 0))))
        else:
            self.moves.append(Move("resize", sizes(size)))

    def _crop(self, move: Move, padding: Padding | None) -> None:
        if padding is not None and (padding := self._in_bytes(padding)) is not None:
            if self.stages[-1].padding not in (None, padding):
                self.end_stage()
            self.stages[-1].padding = padding
            move = move._replace(pads="again" if padding[0] in ("constant", "edge") else "once")
        self.stages[-1].is_whole = False
        self.moves.append(move)

    def _in_bytes(self, padding: Padding) -> Padding | None:
        """The engine pads before the table, so it needs the bytes that have become the fill by now."""
        mode, fill = padding
        if mode != "constant" or self.has_bytes:
            return padding
        values = self.values.as_subclass(torch.Tensor).reshape(self.channels, 256).double()
        is_fill = (values == torch.tensor(fill)[:, None]) & ~values.signbit()
        return (mode, tuple(is_fill.byte().argmax(1).tolist())) if is_fill.any(1).all() else None

    def end_stage(self) -> None:
        self.moves.append(Move("end_stage"))
        self.stages.append(Stage())


def _text_of(argument: Any) -> str:
    """A tensor's numbers are in the moves or the table, and take long to print."""
    return str(argument.shape) if isinstance(argument, torch.Tensor) else f"{type(argument)} {argument!r}"


def sizes(values: Sequence[Any], least: int = 1) -> tuple[int, ...]:
    if not all(isinstance(each, int | np.integer) and least <= each <= _LONGEST_SIDE for each in values):
        raise Declined(f"{list(values)} are not whole numbers of pixels, from {least} up")
    return tuple(map(int, values))


def as_pillow(picture: Any) -> Any:
    """Of [H, W, C]. Every library that we know has imported Pillow."""
    return sys.modules["PIL.Image"].fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
