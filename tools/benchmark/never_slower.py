"""The cases that suit slabloader least, with the same arguments on both sides."""

import torch

from tools.benchmark import goals
from tools.benchmark.contenders import CONTENDERS, LOADERS, setting
from tools.benchmark.race import Entry, race
from tools.benchmark.report import section, spread, table, times
from tools.benchmark.samples import Listed, Records
from tools.benchmark.workloads import Workload, ready_rows


def _mixed_numbers(count):
    return Listed([tuple(i if (i + field) % 2 else i / 2 for field in range(4)) for i in range(count)])


def _falling_back(count):
    """Every batch has a few float64 rows among its float32 ones."""
    return Listed(
        [torch.ones(32, dtype=torch.float64 if i % 7 == 3 else torch.float32) for i in range(count)]
    )


WORKLOADS = {
    "batch-of-1": lambda size: Workload("batch size 1", Records(size(500)), 1),
    "ordinary": lambda size: Workload("images in batches of 64", ready_rows(size(12_800)), 64),
    "strings": lambda size: Workload("strings only", Listed([f"{i}.jpg" for i in range(size(64_000))]), 64),
    "mixed-numbers": lambda size: Workload("ints mixed with floats", _mixed_numbers(size(12_800)), 64),
    "fallback": lambda size: Workload(
        "only fields that torch has to collate", _falling_back(size(12_800)), 64
    ),
}


def run(options):
    names = options.pick_contenders(LOADERS)
    workloads = {name: WORKLOADS[name](options.size) for name in options.pick_workloads(WORKLOADS)}
    if not names or not workloads:
        return [], ""
    # Torch's workers give mixed rows the dtype of the first, so the oracle has the same workers.
    lines = [
        {each: Entry(name, workload, each, setting(LOADERS[each], workers, False), workers) for each in names}
        for name, workload in workloads.items()
        for workers in (0, options.workers)
    ]
    entries = [entry for line in lines for entry in line.values()]
    race(entries, options.rounds)
    rows = []
    for line in lines:
        first = line[names[0]]
        rows.append([first.workload.about, first.setting.label])
        for name, entry in line.items():
            cell = spread(entry.trials)
            if name != "torch" and "torch" in line:
                ratio = line["torch"].median() / entry.median()
                cell += f", {times(ratio)}"
                goals.at_least(f"{first.name}, {first.setting.label}: {name} over torch", ratio, 1)
            rows[-1].append(cell)
    intro = "Milliseconds an epoch, and the speed-up. All have the same arguments, and no persistent workers."
    header = "case", "setting", *(CONTENDERS[name].title for name in names)
    page = section("The least favourable cases", intro, table(header, rows))
    return [entry.as_json() for entry in entries], page
