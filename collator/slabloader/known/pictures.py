"""Datasets that give a picture to a transform, and return its result with a label.

Nothing is drawn for real until a sample or a batch is finished. So whenever anything is odd, the dataset's
own __getitem__ does the work, and raises what it raises.
"""

import functools
import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from slabloader import pixels
from slabloader.datasets.backend import kernels
from slabloader.errors import is_from_a_handler
from slabloader.known import self_check
from slabloader.known.backend import ABSENT
from slabloader.known.chain import Chain, Drawn
from slabloader.known.draft import Draft
from slabloader.known.draws import Draws
from slabloader.known.guard import Guard
from slabloader.known.plan import Allocate, Declined, Indices, Needs, Plan, SeedOf, Step
from slabloader.known.registry import DATASETS
from slabloader.known.sources import Arrays, Files, as_labels, decode_in_pillow
from slabloader.known.wrappers import Tree, through
from slabloader.system.native import NATIVE
from slabloader.torch_internals import why_torch_is_not_plain

DECODING = "JPEG decoding"  # its name among the steps
NOT_KNOWN = "it is not a dataset that slabloader knows"
_KEPT_CHAINS = 16

# The latest, by the id of the transform, which each one's guard keeps alive. So each goes with its dataset,
# to which it has a weak reference. Forked workers inherit them.
_chains: dict[Any, tuple[Chain, Any]] = {}


class _Part(NamedTuple):
    source: Arrays | Files
    chain: Chain
    target_transform: Any
    guard: Guard


class Pictures(Plan):
    def __init__(self, dataset: Any, tree: Tree, guard: Guard, needs: Needs) -> None:
        super().__init__()
        self._dataset, self._tree, self._guard, self._needs = dataset, tree, guard, needs
        self._parts: dict[int, _Part] = {}  # by the id of the dataset
        groups = [tuple(self._add(each)) for each in tree.parts.values()]
        self.steps = [step for group in dict.fromkeys(groups) for step in group]
        parts = list(self._parts.values())
        self.has_samples, self.keeps_strides = bool(parts), needs.shows_samples
        self.is_known = len(parts) == len(tree.parts) and all(part.target_transform is None for part in parts)
        draws_in_python = any(part.chain.draw_box for part in parts)
        self.has_batches = self.is_known and not needs.why_no_batches and not draws_in_python
        self.is_quick = self.has_batches and all(isinstance(part.source, Arrays) for part in parts)
        self._is_one_call = self.is_quick and tree.subsets is not None and parts[0].chain.has_one_stage
        self._draws = any(part.chain.draws for part in parts)
        self.uses_cache = any(isinstance(part.source, Files) for part in parts)
        if self.uses_cache:
            self.steps.append((DECODING, pixels.why_no_decoder()))
        guard.result(why_torch_is_not_plain)
        self._guards = [guard, *{part.chain.guard for part in parts}]

    def _add(self, dataset: Any) -> list[Step]:
        name, guard, steps = type(dataset).__name__, Guard(), list[Step]()
        try:
            source = source_of(dataset, guard)
            transform = guard.attribute(dataset, "transform")
            target_transform = guard.attribute(dataset, "target_transform")
            if transform is None:
                raise Declined("it has no transform")
            if self._needs.is_concurrent:
                raise Declined("with `concurrency`, several threads draw at once")
            if reason := why_torch_is_not_plain():
                raise Declined(reason)
            chain = _chain_of(dataset, transform, source, steps)
            if self._needs.shows_samples and not chain.layouts:
                raise Declined("the program gets single samples, and these are views of larger tensors")
            self._parts[id(dataset)] = _Part(source, chain, target_transform, guard)
            return [(name, None), *steps]
        except Declined as reason:
            return [(name, str(reason)), *((step, why or f"{name} is not fast") for step, why in steps)]
        finally:
            self._guard.include(guard)

    def holds(self) -> bool:
        return all(map(Guard.holds, self._guards))

    def __call__(self, indices: Indices, allocate: Allocate, threads: int, seed_of: SeedOf = None) -> Any:
        draws = Draws(torch.default_generator if self._draws and seed_of is None else None)
        seeds = list(map(seed_of, range(len(indices)))) if self._draws and seed_of else None
        if self._is_one_call:
            field, labels = self._in_one_call(indices, allocate, draws, seeds)
        else:
            rows = _Rows(self, len(indices), allocate, draws, seeds)
            labels, field = as_labels(self._needs.read(rows, indices.tolist())), rows.field
        if labels is None:
            return None
        fields = [field, allocate(labels.shape, torch.int64)]
        fields[1].array()[:] = labels
        return fields if draws.commit() else None

    def _in_one_call(self, indices: Indices, allocate: Allocate, draws: Draws, seeds: Any) -> tuple[Any, Any]:
        ((source, chain, _, _),) = self._parts.values()
        assert isinstance(source, Arrays)
        pictures, indices = source.pictures(), through(self._tree.subsets or [], indices)
        kernels.check_indices(indices, len(pictures))
        drawn = chain.draw(draws, source.size[0], source.size[1], indices % len(pictures), seeds)
        if drawn is None or (labels := source.labels(indices)) is None:
            return None, None
        field = allocate((len(indices), chain.channels, *drawn.sizes[-1]), chain.dtype)
        chain.render(pictures, drawn, field.address)
        return field, labels

    def __getitem__(self, index: Any) -> Any:
        sample, target_transform = self._load(index)
        if sample is None:
            return self._dataset[index]
        return sample if target_transform is None else (sample[0], target_transform(sample[1]))

    def without_the_programs_code(self, index: Any) -> tuple[tuple[Any, ...], bool]:
        sample, target_transform = self._load(index)
        if sample is None:
            return (), False
        return (sample, True) if target_transform is None else (sample[:1], False)

    def locate(self, index: Any) -> tuple[_Part | None, int]:
        dataset, index = self._tree.locate(index) or (None, 0)
        return self._parts.get(id(dataset)), index

    def _load(self, index: Any) -> tuple[Any, Any]:
        """The sample before its target_transform, and that. None if the dataset must load it."""
        part, own_index = self.locate(index)
        # The program's own code has run since the batch began, and may have changed anything.
        if part is None or not (self.is_known or self._is_unchanged(part)):
            return None, None
        source, chain, target_transform, _ = part
        draws = Draws(torch.default_generator if chain.draws else None)
        try:
            label = source.label(own_index)
            picture, drawn = self.open(part, own_index, draws, None)
            channels_last = chain.layouts.get(drawn.history) if self._needs.shows_samples else False
            if channels_last is not None:
                tensor = chain.new_tensor(drawn, channels_last)
                _render(chain, picture, drawn, tensor.data_ptr(), channels_last)
                if draws.commit():
                    image = tensor if chain.kind is torch.Tensor else tensor.as_subclass(chain.kind)
                    return (image, label), target_transform
        except BaseException as error:
            draws.give_up()
            if not isinstance(error, Exception) or is_from_a_handler(error):
                raise
            return None, None
        draws.give_up()
        if channels_last is not None:
            return None, None
        sample = self._dataset[index]
        chain.learn_layout(drawn, sample[0])
        return sample, None

    def _is_unchanged(self, part: _Part) -> bool:
        return part.guard.holds() and part.chain.guard.holds() and not why_torch_is_not_plain()

    def open(self, part: _Part, index: int, draws: Draws, seed: int | None) -> tuple[Any, Drawn]:
        picture = part.source.picture(index, self._needs.cache)
        height, width = (
            picture.shape[:2] if isinstance(picture, np.ndarray) else (picture.height, picture.width)
        )
        drawn = part.chain.draw(draws, height, width, seeds=None if seed is None else [seed])
        if drawn is None:
            raise Declined("the library must transform this picture")
        return picture, drawn


class _Rows:
    """Indexing it writes a batch's next row, and gives the label. So the loader's own loop can run it."""

    def __init__(self, plan: Pictures, count: int, allocate: Allocate, draws: Draws, seeds: Any) -> None:
        self._plan, self._count, self._allocate, self._draws, self._seeds = (
            plan,
            count,
            allocate,
            draws,
            seeds,
        )
        self._row = 0
        self._layout: Any = None
        self.field: Any = None

    def __getitem__(self, index: int) -> Any:
        part, index = self._plan.locate(index)
        if part is None:
            raise Declined("the index is for the dataset to judge")
        chain, row, label = part.chain, self._row, part.source.label(index)
        if type(label) not in (int, np.int64):
            raise Declined("the collator must batch these labels")
        picture, drawn = self._plan.open(part, index, self._draws, self._seeds and self._seeds[row])
        layout = (self._count, chain.channels, *drawn.sizes[-1]), chain.dtype
        if not row:
            self._layout, self.field = layout, self._allocate(*layout)
        elif layout != self._layout:
            raise Declined("the samples differ in shape or dtype")
        address = self.field.address + row * math.prod(layout[0][1:]) * chain.dtype.itemsize
        _render(chain, picture, drawn, address, False, self.field.nbytes)
        self._row += 1
        return label


def _render(chain: Chain, picture: Any, drawn: Drawn, address: int, last: bool, batch_bytes: int = 0) -> None:
    if not chain.render([picture], drawn, address, last, batch_bytes):
        chain.render([decode_in_pillow(picture.data)], drawn, address, last, batch_bytes)


def _chain_of(dataset: Any, transform: Any, source: Arrays | Files, steps: list[Step]) -> Chain:
    """Adds the transform's steps to `steps`, also if it raises Declined."""
    key = id(transform), source.channels, source.size
    chain, _ = _chains.pop(key, (None, None))
    if chain is not None and chain.guard.holds():
        steps += chain.steps
    else:
        draft = Draft(source.channels)
        draft.add(transform)
        steps += draft.steps
        if draft.is_declined:
            name, why = next((name, why) for name, why in steps if why)
            raise Declined(f"its step {name} must run for each sample ({why})")
        self_check.check(chain := Chain(draft), transform, source.size)
    # The callback is all C: a Ctrl-C that lands in a Python one is swallowed.
    _chains[key] = chain, weakref.ref(dataset, functools.partial(_chains.pop, key))
    for oldest in list(_chains)[:-_KEPT_CHAINS]:
        _chains.pop(oldest, None)
    return chain


def source_of(dataset: Any, guard: Guard) -> Any:
    """Raises Declined, also for a dataset that is no library's."""
    base = known_base(type(dataset))
    if base is None or (found := DATASETS.find(base)) is None:
        raise Declined(NOT_KNOWN)
    library, entry = found
    library.require_known_version()
    guard.reader(dataset, base)
    if guard.member(base, "__getitems__") is not ABSENT:
        raise Declined(f"{base.__name__} has been given a __getitems__")
    return entry(dataset, guard)


def known_base(kind: type) -> type | None:
    return next((base for base in kind.__mro__ if DATASETS.find(base)), None)


def plan_pictures(dataset: Any, needs: Needs) -> Plan | None:
    """None if no part of the dataset is of a class in the registry."""
    tree = Tree(dataset, guard := Guard())
    kinds = set(map(type, tree.parts.values()))
    if not any(map(known_base, kinds)):
        return None
    plan = Pictures(dataset, tree, guard, needs)
    return plan if plan.has_samples else Plan(plan.steps)


def path_of(dataset: Any, index: Any) -> str | None:
    """The file of a sample, also where its steps are not known."""
    if not NATIVE:
        return None
    try:
        part, index = Tree(dataset, Guard()).locate(index) or (None, 0)
        source = source_of(part, Guard())
        return source.path(index) if isinstance(source, Files) else None
    except (Declined, LookupError, TypeError):
        return None
