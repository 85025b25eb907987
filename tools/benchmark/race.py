"""Takes entries through their rounds in turn. The first round checks every entry's batches."""

import dataclasses
import statistics

from tools.benchmark.contenders import CONTENDERS, Setting
from tools.benchmark.isolation import TrialFailed, in_fresh_process
from tools.benchmark.report import ms, progress
from tools.benchmark.trial import expected_batches, run_trial
from tools.benchmark.workloads import Workload


@dataclasses.dataclass
class Entry:
    name: str
    workload: Workload
    contender: str
    setting: Setting
    oracle_workers: int = 0  # of the stock loader whose batches are expected
    trials: list[float] = dataclasses.field(default_factory=list)
    failure: str | None = None
    dropped: bool = False

    def median(self):
        return statistics.median(self.trials) if self.trials else None

    def as_json(self):
        return {
            "workload": self.name,
            "contender": self.contender,
            "setting": self.setting.label,
            "epoch_s": self.median(),
            "trials": self.trials,
            "failure": self.failure,
        }


def race(entries, rounds, is_close=lambda entry: True):
    """After the first round, only the entries that are close to winning go on."""
    expected = {}
    for number in range(rounds):
        for entry in entries:
            if entry.failure or entry.dropped:
                continue
            oracle = CONTENDERS[entry.contender].is_peer, entry.oracle_workers
            key = (entry.name, *oracle) if number == 0 else None
            if key and key not in expected:
                expected[key] = in_fresh_process(expected_batches, entry.workload, *oracle)
            _add_trial(entry, expected.get(key))
            outcome = "failed" if entry.failure else f"{ms(entry.trials[-1])} ms"
            progress(f"round {number + 1}, {entry.name}, {entry.contender}, {entry.setting.label}: {outcome}")
        for entry in entries:
            entry.dropped |= not entry.failure and not is_close(entry)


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
        if not CONTENDERS[entry.contender].is_peer:
            raise TrialFailed(f"{who}: {error}") from None
        entry.failure = f"{who} failed: {str(error).splitlines()[-1]}"
