"""Does a library's collate function in its place, for the batches whose result is certain.

Any other batch goes to the function itself. The first of each kind in a process is made both ways.
"""

import types
from typing import Any

import torch

from slabloader.errors import Refusal, is_from_a_handler
from slabloader.known.arrow import TableBatch
from slabloader.known.columns import Columns
from slabloader.known.guard import Guard
from slabloader.known.plan import Declined, Step
from slabloader.known.registry import COLLATORS
from slabloader.known.same import confirm, is_same
from slabloader.slabs.backend import Pool
from slabloader.system.native import NATIVE
from slabloader.torch_internals import handlers_are_usual, why_torch_is_not_plain


class Collation:
    """An entry of the registry makes one. Each method but `finish` may raise, and then has changed nothing.

    Settings are read from the library's object at each batch, so only its code needs a guard.
    """

    def __init__(self, fn: Any, guard: Guard) -> None:
        self.fn, self.name = fn, name_of(fn)

    def from_samples(self, samples: list[Any], pool: "Pool | None") -> tuple[Any, Any]:
        """The batch before `finish`, and its kind for the self-check."""
        raise NotImplementedError

    def from_columns(self, columns: Columns, pool: "Pool | None") -> tuple[Any, Any]:
        raise Declined("it does not take the rows of a table")

    def agrees(self, batch: Any, samples: list[Any]) -> bool:
        return is_same(batch, self.fn(samples))

    def finish(self, batch: Any) -> Any:
        """The part that draws random numbers or calls the program's code."""
        return batch


class _TorchsDefault(Collation):
    """For tables alone. Samples go to the Builder, as does a table with lists, which torch transposes."""

    def from_columns(self, columns: Columns, pool: "Pool | None") -> tuple[Any, Any]:
        batch, kinds = {}, []
        for key, column in columns.items():
            if column is None or (column.form == "python" and column.lengths is not None):
                raise Declined("it has text or lists")
            batch[key] = column.stacked(pool)
            kinds.append(column.kind)
        return batch, tuple(kinds)


def name_of(fn: Any) -> str:
    return str((fn if type(fn) is types.FunctionType else type(fn)).__name__)


def collation_of(fn: Any, guard: Guard) -> Collation | None:
    """None for a function that is not in the registry. Raises Declined."""
    if (found := COLLATORS.find(fn if type(fn) is types.FunctionType else type(fn))) is None:
        return None
    library, entry = found
    library.require_known_version()
    return entry(fn, guard)  # type: ignore[no-any-return]


class KnownCollator:
    """`steps` is for the report. It says "fast" once any batch has been."""

    def __init__(self, fn: Any, fast: bool | str) -> None:
        self._fn, self._is_on, self._verifies = fn, bool(fast) and NATIVE, fast == "verify"
        self._guard: Guard | None = None
        self._collation: Collation | None = None
        self._has_made_one = False
        self.steps: list[Step] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownCollator, (self._fn, "verify" if self._verifies else self._is_on)

    def collation(self) -> Collation | None:
        if self._is_on and (self._guard is None or not self._guard.holds()):
            self._guard, self._collation, self._has_made_one = Guard(), None, False
            try:
                if self._fn is None:
                    self._collation = _TorchsDefault(torch.utils.data.default_collate, self._guard)
                else:
                    self._collation = collation_of(self._fn, self._guard)
            except Exception as error:
                self._note(name_of(self._fn), error)
        return self._collation

    def collate(self, samples: Any, pool: "Pool | None") -> Any:
        """None where the function itself must run."""
        if (collation := self.collation()) is None or type(samples) not in (list, TableBatch):
            return None
        try:
            if reason := why_torch_is_not_plain():
                raise Declined(reason)
            if type(samples) is list:
                (batch, kind), as_list = collation.from_samples(samples, pool), samples.copy
            elif self._fn is not None or handlers_are_usual():
                (batch, kind), as_list = collation.from_columns(samples.columns(), pool), samples.samples
            else:
                return None
            kind = collation.name, kind
            confirm(kind, lambda: collation.agrees(batch, as_list()), collation.name, self._verifies)
        except Exception as error:
            self._note(collation.name, error)
            return None
        if not self._has_made_one and self._fn is not None:
            self._has_made_one, self.steps = True, [(collation.name, None)]
        return collation.finish(batch)

    def _note(self, name: str, error: Exception) -> None:
        if isinstance(error, Refusal) or (type(error) is not Declined and is_from_a_handler(error)):
            raise error
        if not self._has_made_one and self._fn is not None:
            self.steps = [
                (name, str(error) if type(error) is Declined else f"it gets odd samples ({error!r})")
            ]
