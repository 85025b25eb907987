"""Takes entries through their rounds in turn. The first round checks every entry's batches."""

import dataclasses
import statistics
import time

from tools.benchmark.contenders import CONTENDERS, Setting
from tools.benchmark.isolation import TrialFailed, in_fresh_process
from tools.benchmark.report import ms, progress
from tools.benchmark.trial import expected_batches, run_trial
from tools.benchmark.workloads import Workload

# A setting gets no more rounds if its best one is this much slower than the worst of its contender's best.
# One setting's rounds differ by up to a factor of two on a busy machine.
_OUT_OF_REACH = 3.0


@dataclasses.dataclass
class Entry:
    name: str
    workload: Workload
    contender: str
    setting: Setting
    trials: list[dict] = dataclasses.field(default_factory=list)
    failure: str | None = None
    dropped: bool = False

    def values(self, key="epoch_s"):
        return [trial[key] for trial in self.trials if key in trial]

    def median(self, key="epoch_s"):
        return statistics.median(values) if (values := self.values(key)) else None

    def as_json(self):
        return {
            "workload": self.name,
            "contender": self.contender,
            "setting": self.setting.label,
            "epoch_s": self.median(),
            "trials": self.trials,
            "failure": self.failure,
        }


def race(entries, rounds, drop_slow_settings=False):
    expected = {}
    for number in range(rounds):
        for entry in entries:
            if entry.failure or entry.dropped:
                continue
            kind = CONTENDERS[entry.contender].kind
            order = "peer" if kind == "peer" else entry.setting.seeding
            key = (entry.name, order) if number == 0 and kind != "limit" else None
            if key and key not in expected:
                expected[key] = in_fresh_process(expected_batches, entry.workload, order)
            start = time.monotonic()
            _add_trial(entry, expected.get(key))
            outcome = "failed" if entry.failure else f"{ms(entry.values()[-1])} ms"
            progress(
                f"round {number + 1}/{rounds}, {entry.name}, {entry.contender}, {entry.setting.label}: "
                f"{outcome} (took {time.monotonic() - start:.1f} s)"
            )
        for entry in entries if drop_slow_settings else []:
            if not entry.failure:
                rival = best(entries, entry.name, entry.contender)
                entry.dropped |= min(entry.values()) > _OUT_OF_REACH * max(rival.values())


def best(entries, name, *contenders):
    """The fastest of these contenders' settings on one workload, or None."""
    running = (entry for entry in entries if not entry.failure and not entry.dropped)
    chosen = [entry for entry in running if entry.name == name and entry.contender in contenders]
    return min(chosen, key=Entry.median, default=None)


def _add_trial(entry, expected):
    try:
        entry.trials.append(in_fresh_process(run_trial, entry.workload, entry.setting, expected))
    except TrialFailed as error:
        who = f"{CONTENDERS[entry.contender].title} ({entry.setting.label}) on `{entry.name}`"
        if CONTENDERS[entry.contender].kind != "peer":
            raise TrialFailed(f"{who}: {error}") from None
        entry.failure = f"{who} failed: {str(error).splitlines()[-1]}"
