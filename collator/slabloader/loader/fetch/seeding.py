"""Where the random numbers of a batch come from. A fetcher is given one Seeding, and tells it each step."""

from collections.abc import Callable
from typing import Any

from slabloader.datasets.draws import Sample, current_sample
from slabloader.introspect.walk import AttributeWatch
from slabloader.loader.config import Config
from slabloader.loader.fetch.dataset_state import DatasetGenerators
from slabloader.loader.progress import Once
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot, differing
from slabloader.loader.sampling.seeds import Place, SampleSeeder, Seeder, derive, torch_seeds

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # This is the usual multiplier for mixing 64 bits.
_MOST_WATCHES = 32  # A dataset that fills a cache changes its attributes again and again, to no purpose here.
_MADE_LATE = (
    "The random generator {} was made in mid-epoch, so a few batches may have drawn from it before sample "
    "seeding found it. Their numbers depend on the workers, and may repeat. Make it in __init__, or use "
    "slabloader.rng()."
)
_SHARED = (
    "With concurrency={}, samples drew from {}. Samples in flight share that generator, so those draws "
    "differ from run to run and after a resume. For augmentations, use slabloader.rng() in __getitem__."
)


class Seeding:
    """Torch's seeding: a process is seeded once, and its generators go on from batch to batch."""

    carries_generators = True  # The generators are part of a worker's state, so their changes are recorded.
    before_sample: Callable[[int], None] | None = None  # The reader calls it with each row.
    replaced_row: int | None = None  # The fetcher sets it while it reads a spare for that row.

    def __init__(self, config: Config) -> None:
        # Under install() and with no workers, nothing is ever resumed or replaced.
        is_never_restored = self.carries_generators and config.is_installed and not config.workers
        self._config, self.generators = config, DatasetGenerators({} if is_never_restored else config.roots())
        self.warnings: list[str] = []

    def run(self, load: Callable[[], Any], place: Place, rows: Any) -> Any:
        """Calls `load`, which makes the batch of these rows. It may do so twice."""
        return load()

    def before(self, step: str) -> None:
        """A step that works on the whole batch comes next."""

    def torch_seeds(self) -> Callable[[int], int] | None:
        """If each row has its own seed for torch's generator, this gives it."""
        return None

    def spare_key(self, seed: tuple[int, int], number: int, row: int) -> int:
        """It chooses the spares for a bad sample, and is the same in every process."""
        mixed = seed[0]
        for part in (seed[1], number, row):
            mixed = (mixed + part + 1) * _GOLDEN_RATIO % 2**64
            mixed ^= mixed >> 32
        return mixed


class SampleSeeding(Seeding):
    """Every generator is seeded before each sample and each step, so any process makes the same batch."""

    carries_generators = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._place = Place(-1, 0)
        self._rows: Any = None
        self._seeders: dict[str, Any] = {}
        self._watch: AttributeWatch | None = None
        self._watches_left, self._is_new = _MOST_WATCHES, True
        self._has_skipped_a_search = self._has_reported_late = False

    def run(self, load: Callable[[], Any], place: Place, rows: Any) -> Any:
        if place.key != self._place.key:
            self._seeders = {}
        self._place, self._rows = place, rows
        if self._is_new:  # worker_init_fn may have made generators.
            self.generators.search()
        batch = self._apart_from_the_trainer(load)
        if not self._has_drawn_unseeded():
            return batch
        del batch
        return self._apart_from_the_trainer(load)

    def _apart_from_the_trainer(self, load: Callable[[], Any]) -> Any:
        if self._config.workers:
            return load()
        of_trainer, outer = self.generators.snapshot(), current_sample.get()
        try:
            return load()
        finally:
            self.generators.restore(of_trainer)
            current_sample.set(outer)

    def _has_drawn_unseeded(self) -> bool:
        """Many datasets make a generator on first use in a process, and that batch has to be made again.

        A new attribute shows at once. A generator inside a container shows only at the next search.
        """
        generators, held = self.generators, self.generators.own
        is_new, self._is_new = self._is_new, False
        if has_changed := self._watch is not None and self._watch.has_changed():
            generators.search()
            self._watches_left -= generators.own.keys() == held.keys()
        else:
            generators.note_batch()
        now, may_be_late = generators.own, self._has_skipped_a_search and not has_changed
        self._has_skipped_a_search = now is held
        if now is held:
            return False
        self._watch = AttributeWatch(generators.roots) if self._watches_left > 0 else None
        if all(now[name] is held.get(name) for name in now):
            return False
        self._seeders, made = {}, now.keys() - held.keys()
        if made and may_be_late and not self._has_reported_late:
            self._has_reported_late = True
            self.warnings.append(Once(_MADE_LATE.format(min(made))))
        return is_new or bool(made)

    def before(self, step: str) -> None:
        if (seeder := self._seeders.get(step)) is None:
            seeder = self._seeders[step] = Seeder(derive(self._place.key, step), self.generators.own)
        seeder(self._place.position)

    def before_sample(self, row: int) -> None:
        if (seeder := self._seeders.get("sample")) is None:
            key, held = derive(self._place.key, "sample"), self.generators.own
            seeder = self._seeders["sample"] = SampleSeeder(key, held, self._config.dataset)
        if self.replaced_row is not None:
            seeder(self._place.position + self.replaced_row, None)
        else:
            is_plain = type(self._rows) in (list, memoryview)  # To index anything else could run user code.
            seeder(self._place.position + row, self._rows[row] if is_plain else None)

    def torch_seeds(self) -> Callable[[int], int]:
        return torch_seeds(derive(self._place.key, "sample"), self._place.position)

    def spare_key(self, seed: tuple[int, int], number: int, row: int) -> int:
        return derive(self._place.key, "spare", self._place.position + row)


class ConcurrentSeeding(SampleSeeding):
    """Samples in flight share the generators, so only `rng()` is their own. Other draws are reported."""

    _shared: Snapshot | None = None  # These are the generators from before the samples began.
    _has_warned = False

    def _apart_from_the_trainer(self, load: Callable[[], Any]) -> Any:
        def load_and_check() -> Any:
            try:
                return load()
            finally:
                self._check_for_draws()

        return super()._apart_from_the_trainer(load_and_check)

    def before(self, step: str) -> None:
        self._check_for_draws()
        super().before(step)
        if step == "shared" and not self._has_warned:
            self._shared = self.generators.snapshot()

    def before_sample(self, row: int) -> None:
        key, position, _ = self._place
        row = row if self.replaced_row is None else self.replaced_row
        current_sample.set(samples_in_flight(Place(key, position + row), 1)[0])

    def _check_for_draws(self) -> None:
        before, self._shared = self._shared, None
        if before is not None and (moved := differing(before, self.generators.snapshot())):
            name, self._has_warned = next(iter(moved)), True
            what = f"the global generator of {name}" if name in GLOBALS else name
            self.warnings.append(Once(_SHARED.format(self._config.concurrency, what)))


def samples_in_flight(place: Place, count: int) -> list[Sample]:
    """Each takes its seeds along, since the global generators cannot be seeded for it."""
    key = derive(place.key, "sample")
    seed_of = torch_seeds(key, place.position)
    return [Sample(key, place.position + row, seed_of(row)) for row in range(count)]


def seeding_for(config: Config) -> Seeding:
    if config.seeding == "torch":
        return Seeding(config)
    return (ConcurrentSeeding if config.concurrency > 1 else SampleSeeding)(config)
