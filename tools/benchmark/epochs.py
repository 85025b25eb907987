"""Every workload through every contender, each at its best setting."""

from slabwatch.units import format_size
from tools.benchmark import goals
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.race import Entry, best, race
from tools.benchmark.report import ms, section, spread, table, times
from tools.benchmark.workloads import WORKLOADS

_PEERS = [name for name, contender in CONTENDERS.items() if contender.kind == "peer"]
# The others repeat one of these, a real pipeline or a case of the images suite.
_PUBLISHED = "transform", "gather", "records", "images", "small", "small-with-workers", "detection"
_METHOD = (
    "Samples that cost little, so that the loader's own work shows. Milliseconds an epoch, with each loader "
    "in a fresh process, at the faster of no workers and persistent ones. The other loaders are torchdata's "
    "nodes, SPDL and Grain, which get a hand-written NumPy collate function. The Collator runs in torch's "
    "loader, and the speed-up is that of slabloader's DataLoader over torch's."
)


def run(options):
    if not (names := options.pick_workloads(_PUBLISHED if options.publish else WORKLOADS)):
        return {}, ""
    missing = {name: CONTENDERS[name].missing() for name in options.pick_contenders(CONTENDERS)}
    notes, workloads = [note for note in missing.values() if note], {}
    for name in names:
        try:
            workloads[name] = WORKLOADS[name](options.size)
        except ImportError as error:
            notes.append(f"`{name}` is left out: {error}. `make benchmark` installs what it needs.")
    entries = [
        Entry(name, workload, contender, setting)
        for name, workload in workloads.items()
        for contender, note in missing.items()
        if not note and _takes_part(contender, workload)
        for setting in CONTENDERS[contender].settings(options.workers)
        if setting.has_workers or not workload.workers_only
    ]
    race(entries, options.rounds, drop_slow_settings=True)
    notes += [entry.failure for entry in entries if entry.failure]
    winners = {
        name: {contender: entry for contender in CONTENDERS if (entry := best(entries, name, contender))}
        for name in workloads
    }
    figures = {
        "best": {name: {c: entry.as_json() for c, entry in each.items()} for name, each in winners.items()},
        "entries": [entry.as_json() for entry in entries],
        "notes": notes,
    }
    summary = table(
        ("workload", "batch", "torch", "best other loader", "Collator", "DataLoader", "speed-up"),
        [_summary(entries, name, workload) for name, workload in workloads.items()],
    )
    pages = [section("Synthetic workloads", _METHOD, summary, "\n".join(f"- {note}" for note in notes))]
    if not options.publish:
        pages += [_details(name, workloads[name], each) for name, each in winners.items()]
    return figures, "\n\n".join(pages)


def _takes_part(contender, workload):
    if contender == "plug-in" and workload.drop_in_dataset is not None:
        return False  # it gets finished samples, so there is nothing to fuse
    if contender == "limit":
        return not workload.workers_only
    return workload.stack is not None or not CONTENDERS[contender].needs_stack


def _summary(entries, name, workload):
    stock, plug_in, limit = (best(entries, name, each) for each in ("torch", "plug-in", "limit"))
    peer, ours = best(entries, name, *_PEERS), best(entries, name, "drop-in", "persistent")
    if ours and stock and workload.target:
        goals.at_least(f"{name}, over torch", stock.median() / ours.median(), workload.target)
    if ours and peer and workload.peer_target:
        goals.at_least(f"{name}, over the best peer", peer.median() / ours.median(), workload.peer_target)
    if ours and limit and workload.limit_target:
        goals.at_most(f"{name}, time over the limit", ours.median() / limit.median(), workload.limit_target)
    cells = [ms(entry.median()) if entry else "" for entry in (stock, peer, plug_in, ours)]
    if peer:
        cells[1] += f" ({CONTENDERS[peer.contender].title})"
    speed_up = times(stock.median() / ours.median()) if stock and ours else ""
    return [f"`{name}`: {workload.about}", f"{workload.batch_size:,}", *cells, speed_up]


def _details(name, workload, winners):
    rows = []
    for contender, entry in winners.items():
        ratio = times(winners["torch"].median() / entry.median()) if "torch" in winners else ""
        start = [CONTENDERS[contender].title, entry.setting.label, spread(entry.values()), ratio]
        if contender == "limit":
            start[0] += ": a plain copy" if workload.copy_is_the_limit else ": `__getitem__` alone"
            rows.append([*start, "", "", "", ""])
            continue
        seconds = (entry.median(key) for key in ("cold_epoch_s", "first_batch_s", "cpu_s"))
        rows.append([*start, *(ms(s) if s else "" for s in seconds), format_size(entry.median("peak_bytes"))])
    header = "loader", "setting", "epoch ms (range)", "speed-up", "first epoch ms", "warm first batch ms"
    return section(
        f"`{name}`",
        f"{len(workload.dataset):,} samples in batches of {workload.batch_size:,}: {workload.about}.",
        table((*header, "trainer CPU ms", "peak added memory"), rows),
    )
