"""Loads every sample both ways, for `fast_samples="verify"`, and raises at the first difference."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.data import default_collate

from slabloader.errors import Refusal
from slabloader.known.pictures import path_of
from slabloader.known.plan import Plan, SeedOf
from slabloader.known.same import is_same_tensor


class Generators(Protocol):
    def snapshot(self) -> dict[str, bytes]: ...
    def restore(self, snapshot: dict[str, bytes]) -> None: ...


class Verifier:
    """Indexing it gives the dataset's own sample, once the plan's has been found equal."""

    def __init__(self, plan: Plan, dataset: Any, generators: Generators) -> None:
        self._plan, self._dataset, self._generators = plan, dataset, generators

    def __getitem__(self, index: Any) -> Any:
        before = self._generators.snapshot()
        ours, is_all = self._plan.without_the_programs_code(index)
        after = self._generators.snapshot()
        self._generators.restore(before)
        theirs = self._theirs(index) if is_all else self._dataset[index]
        for field, (mine, other) in enumerate(zip(ours, theirs if ours else (), strict=False)):
            self._compare(index, field, mine, other)
            if self._plan.keeps_strides and torch.is_tensor(mine) and mine.stride() != other.stride():
                self._refuse(index, f"field {field} has the strides {mine.stride()}, not {other.stride()}")
        if is_all:
            self._compare_generators(index, after)
        return theirs

    def batch(self, load: Callable[[], Any], indices: list[int], seed_of: SeedOf) -> Any:
        """`load` gives the plan's fields, or None."""
        before = self._generators.snapshot()
        if (fields := load()) is None:
            return None
        after = self._generators.snapshot()
        self._generators.restore(before)
        names = list(fields) if isinstance(fields, dict) else range(len(fields))
        ours = {name: fields[name].tensor() for name in names}
        for row, index in enumerate(indices):
            if seed_of is not None:
                torch.default_generator.manual_seed(seed_of(row))
            theirs = default_collate([self._theirs(index)])
            for name, mine in ours.items():
                self._compare(index, name, mine[row], theirs[name][0])
        if seed_of is None:
            self._compare_generators(indices[-1], after)
        return fields

    def _theirs(self, index: Any) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:
            self._refuse(index, f"only the dataset's own code raises {error!r}")

    def _compare(self, index: Any, field: Any, ours: Any, theirs: Any) -> None:
        if type(ours) is not type(theirs):
            self._refuse(index, f"field {field} is a {type(ours).__name__}, not a {type(theirs).__name__}")
        if torch.is_tensor(ours) and not is_same_tensor(ours, theirs):
            self._refuse(index, f"field {field} has another dtype, shape or values")
        if type(ours) is int and ours != theirs:
            self._refuse(index, f"field {field} is {ours}, not {theirs}")

    def _compare_generators(self, index: Any, ours: dict[str, bytes]) -> None:
        if self._generators.snapshot() != ours:
            self._refuse(index, "other random numbers have been drawn by its end")

    def _refuse(self, index: Any, difference: str) -> None:
        path = path_of(self._dataset, index)
        raise Refusal(
            f"The fast way to load sample {index}{f' ({path})' if path else ''} differs from the dataset's "
            f"own: {difference}. Load with fast_samples=False, or --fast-samples off, and please report this."
        )
