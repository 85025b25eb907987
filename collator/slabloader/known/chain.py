"""A transform whose steps are all known: it draws for samples, and renders them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader import pixels
from slabloader.known.backend import Planner
from slabloader.known.draft import Draft, Move, Stage
from slabloader.known.draws import Draws
from slabloader.known.plan import Declined, Indices

_ONLY_ROW = np.zeros(1, np.int64)
_DRAWING = frozenset({"random_crop", "random_box", "flip"})
_KEPT_RENDERERS = 64  # Without a crop, each file can have a size of its own.


class Drawn(NamedTuple):
    plans: NDArray[np.int32]  # for each stage
    sizes: list[list[int]]  # of what each stage makes
    history: int  # see chain_plan() in draws.h
    resizer: int  # of the first stage


class Chain:
    def __init__(self, draft: Draft) -> None:
        if draft.is_pillow:
            raise Declined("its transform does not end in a tensor")
        values = draft.values.detach().as_subclass(torch.Tensor).reshape(draft.channels, 256).contiguous()
        if values.element_size() > 8:
            raise Declined(f"its transform ends in {values.dtype}")
        table = values.view(torch.uint8).numpy().view(f"u{values.element_size()}")
        self.channels, self.dtype, self.kind = draft.channels, values.dtype, type(draft.values)
        self.guard, self.steps, self.draw_box = draft.guard, draft.steps, draft.draw_box
        self.moves = (*draft.moves, Move("end_stage"))
        self.draws = any(move.kind in _DRAWING for move in self.moves)
        self.has_one_stage = len(draft.stages) == 1
        # Two chains with the same key do the same, and so do their transforms.
        self.key = tuple(draft.calls), self.moves, self.dtype, table.tobytes()
        # Whether the library's tensor has its channels last, for each history that has been seen to tell.
        self.layouts: dict[int, bool] = {}
        self._planner, self._last = Planner(self.moves), len(draft.stages) - 1
        self._renderer = functools.lru_cache(_KEPT_RENDERERS)(
            functools.partial(_renderer, draft.stages, draft.channels, None if draft.has_bytes else table)
        )

    def draw(
        self,
        draws: Draws,
        height: int,
        width: int,
        rows: Indices = _ONLY_ROW,
        seeds: Sequence[int] | None = None,
    ) -> Drawn | None:
        """For sources of one size. None if the library must transform one of them."""
        box, resizer = None, 0
        if self.draw_box is not None:
            box, resizer = draws.in_python(self.draw_box, height, width)
        planned = self._planner.plan(draws.twister, height, width, rows, seeds, box)
        return planned and Drawn(*planned, resizer)

    def render(
        self, sources: Any, drawn: Drawn, address: int, channels_last: bool = False, batch_bytes: int = 0
    ) -> bool:
        """False if Pillow must decode a JPEG after all. Several stages take only one row at a time."""
        for stage, (height, width) in enumerate(drawn.sizes):
            resizer = 0 if stage else drawn.resizer
            if stage == self._last:
                renderer = self._renderer(stage, resizer, height, width, channels_last)
                return not renderer.write(sources, drawn.plans[stage], address, batch_bytes=batch_bytes)
            between = np.empty((height, width, self.channels), np.uint8)
            renderer = self._renderer(stage, resizer, height, width, True)
            if renderer.write(sources, drawn.plans[stage], between.ctypes.data):
                break
            sources = [between]
        return False

    def new_tensor(self, drawn: Drawn, channels_last: bool) -> torch.Tensor:
        shape = [self.channels, *drawn.sizes[-1]]
        return torch.empty_strided(shape, _strides(shape, channels_last), dtype=self.dtype)

    def learn_layout(self, drawn: Drawn, theirs: torch.Tensor) -> None:
        """Which strides the library's result has depends on its version and on what was drawn.

        So it is asked once for each history. A result that is a part of a larger tensor is always its own.
        """
        matches = [last for last in (False, True) if theirs.stride() == _strides(theirs.shape, last)]
        is_whole = theirs.untyped_storage().nbytes() == theirs.numel() * theirs.element_size()
        if len(matches) == 1 and is_whole:
            self.layouts[drawn.history] = matches[0]


def _strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    channels, height, width = shape
    return (1, width * channels, channels) if channels_last else (height * width, width, 1)


def _renderer(
    stages: list[Stage],
    channels: int,
    table: Any,
    stage: int,
    resizer: int,
    height: int,
    width: int,
    last: bool,
) -> "pixels.Renderer":
    resizers = stages[stage].resizers
    padding: Any
    padding, fill = stages[stage].padding or ("constant", None)
    return pixels.Renderer(
        (channels, height, width),
        table=table if stage == len(stages) - 1 else None,
        channels_last=last,
        resizer=resizers[resizer] if resizers else None,
        padding=padding,
        fill=fill,
    )
