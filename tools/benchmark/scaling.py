"""Whether the drop-in's cost grows faster than its work, and how much one trainer can take."""

import numpy as np

from tools.benchmark.contenders import drop_in, seeded_by_sample, setting, stock_torch
from tools.benchmark.race import Entry, race
from tools.benchmark.report import section, spread, table, times
from tools.benchmark.samples import Listed
from tools.benchmark.workloads import Workload

_MANY_WORKERS = 64
_NAMES = {stock_torch: "stock torch", drop_in: "drop-in", seeded_by_sample: "drop-in, sample seeding"}


class Wide(Listed):
    def __init__(self, count, fields):
        super().__init__(np.random.default_rng(0).random((count, 16), np.float32))
        self.keys = [f"field{number}" for number in range(fields)]

    def __getitem__(self, index):
        return dict.fromkeys(self.keys, self.samples[index])


def run(options):
    def entry(name, count=20_000, batch=100, fields=4, workers=options.workers, loader=drop_in):
        workload = Workload(name, Wide(options.size(count), fields), batch)
        contender = "torch" if loader is stock_torch else "persistent"
        return Entry(name, workload, contender, setting(loader, workers, True))

    grown = [
        (entry("20,000 samples of 4 fields, in batches of 100"), 1),
        (entry("10x the samples", count=200_000), 10),
        (entry("10x the batch size, and as many batches", count=200_000, batch=1000), 10),
        (entry("10x the fields", fields=40), 10),
        (entry("10x the workers", workers=10 * options.workers), 1),
    ]
    crowded = [
        entry(_NAMES[loader], count=4 * count, batch=4, fields=2, workers=workers, loader=loader)
        for loader, count in ((stock_torch, 500), (drop_in, 10_000), (seeded_by_sample, 10_000))
        for workers in (options.workers, _MANY_WORKERS)
    ]
    entries = [each for each, _ in grown] + crowded
    race(entries, options.rounds)

    base = entries[0].median()
    growth = [
        [each.name, each.setting.label, spread(each.values()), f"{work}x", times(each.median() / base)]
        for each, work in grown
    ]
    costs = []
    for each in crowded:
        batches = -(-len(each.workload.dataset) // each.workload.batch_size)
        cpu = each.median("cpu_s") / batches
        rates = f"{1 / cpu:,.0f}", f"{batches / each.median():,.0f}"
        costs.append([each.name, each.setting.label, f"{batches:,}", f"{cpu * 1e6:,.1f}", *rates])
    header = "loader", "setting", "batches", "trainer CPU µs a batch", "batches/s it allows", "measured"
    pages = (
        section("Scaling", table(("the drop-in", "setting", "epoch ms (range)", "work", "time"), growth)),
        section("The trainer's cost", "Batches of four samples with two small fields.", table(header, costs)),
    )
    return [each.as_json() for each in entries], "\n\n".join(pages)
