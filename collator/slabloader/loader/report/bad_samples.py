"""The trainer's record of an epoch's bad samples, and the errors for too many of them."""

import dataclasses
import math
from typing import Any, NamedTuple

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.report.failures import Frozen, name_sample, summary, thaw
from slabwatch.errors import printable

_NAMED_IN_LOG = 5
# Until an epoch of unknown length has ended, it is taken to be at least this long. Otherwise two bad
# samples at its start would fail it.
_ASSUMED_LENGTH = 1000


@dataclasses.dataclass(frozen=True)
class BadSample:
    """`index` counts from the start of its worker's stream, for an IterableDataset."""

    index: Any
    error: Exception
    description: str | None


BadSampleRecord = tuple[Any, Frozen, str | None]  # A BadSample crosses processes in this form.


class Limit(NamedTuple):
    fraction: float
    length: int | None

    def allowed(self, seen: int) -> int:
        length = max(seen, _ASSUMED_LENGTH if self.length is None else self.length)
        return max(1, math.floor(self.fraction * length + 1e-9))


class BadSampleLog:
    def __init__(self, config: Config, limit: Limit) -> None:
        self._config, self.limit = config, limit
        self._batches: dict[int, list[BadSampleRecord]] = {}
        self._thawed: dict[int, list[BadSample]] = {}
        self._named = self._summed_up = 0

    @property
    def records(self) -> list[BadSample]:
        """The errors are unpickled only when somebody looks."""
        for number in [number for number in self._batches if number not in self._thawed]:
            self._thawed[number] = [
                BadSample(at, thaw(error), text) for at, error, text in self._batches[number]
            ]
        return [record for records in self._thawed.values() for record in records]

    def add(self, number: int, records: list[BadSampleRecord]) -> None:
        """After an interrupt, a batch may be added again."""
        if records:
            self._batches[number] = records
            for record in self.records[self._named : _NAMED_IN_LOG] if self._named < _NAMED_IN_LOG else ():
                self._named += 1
                messages.warn(
                    f"{'Skipped' if self._config.on_error == 'skip' else 'Replaced'} {self._name(record)}"
                )

    def _name(self, record: BadSample) -> str:
        name = name_sample(self._config, record.index, record.description)
        return printable(f"{name}: {summary(record.error)}")

    def seen(self, delivered: int, bad: int) -> int:
        replaces_rows = self._config.on_error == "replace" and not self._config.is_stream
        return delivered if replaces_rows else delivered + bad

    def excess(self, count: int, seen: int, ended: bool = False) -> RuntimeError | None:
        """Returns the error that ends the epoch, if too many of the samples seen are bad."""
        allowed = (self.limit._replace(length=seen) if ended else self.limit).allowed(seen)
        if count <= allowed:
            return None
        return self._error(
            f"Too many bad samples: {count} in this epoch, where max_bad_fraction="
            f"{self.limit.fraction:g} allows {allowed}. Repair the data, or raise max_bad_fraction."
        )

    def no_replacement(self) -> RuntimeError:
        return self._error(
            f"Too many bad samples: no good one was found to replace a bad one, within max_bad_fraction="
            f"{self.limit.fraction:g}. Repair the data, or raise max_bad_fraction."
        )

    def stranded_ranks(self) -> RuntimeError:
        return self._error(
            'Every sample of a batch is bad. Dropping it, as on_error="skip" does, would leave this rank a '
            'step short and the others waiting for ever. Use on_error="replace" with torch.distributed.'
        )

    def _error(self, text: str) -> RuntimeError:
        first = "".join(f"\n  {self._name(record)}" for record in self.records[:_NAMED_IN_LOG])
        rank = "" if self._config.log_rank is None else f" on rank {self._config.log_rank}"
        error = RuntimeError(f"{text}\nloader.bad_samples{rank} lists them. The first:{first}")
        error.__cause__ = self.records[0].error if self.records else None
        return error

    def sum_up(self, count: int) -> None:
        """`count` includes the part of the epoch that came before a resume."""
        known = sum(map(len, self._batches.values()))
        if (unnamed := known - max(_NAMED_IN_LOG, self._summed_up)) > 0:
            self._summed_up = known
            messages.warn(
                f"{unnamed} more bad samples, {count} in this epoch. loader.bad_samples lists them."
            )
