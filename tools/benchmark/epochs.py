"""Every workload through every contender, each at its best setting."""

from tools.benchmark import goals
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.race import Entry, best, race
from tools.benchmark.report import ms, section, table, times
from tools.benchmark.workloads import WORKLOADS

_PEERS = [name for name, contender in CONTENDERS.items() if contender.is_peer]
_CLOSE = 1.3  # A setting that is this much slower than the best of its column gets no more rounds.
_METHOD = (
    "Samples that cost little, so that the loader's own work shows. Milliseconds an epoch, with each loader "
    "in a fresh process, at the faster of no workers and persistent ones. The other loaders are torchdata's "
    "nodes and SPDL on threads, and Grain without workers, which get a hand-written NumPy collate function. "
    "The Collator runs in torch's loader, and the speed-up is that of slabloader's DataLoader over torch's."
)


def run(options):
    if not (names := options.pick_workloads(WORKLOADS)):
        return {}, ""
    missing = {name: CONTENDERS[name].missing() for name in options.pick_contenders(CONTENDERS)}
    notes = [note for note in missing.values() if note]
    workloads = {name: WORKLOADS[name](options.size) for name in names}
    entries = [
        Entry(name, workload, contender, setting)
        for name, workload in workloads.items()
        for contender, note in missing.items()
        if not note and (workload.stack is not None or contender not in _PEERS)
        for setting in CONTENDERS[contender].settings(options.workers)
        if setting.has_workers or not workload.workers_only
    ]

    def is_close(entry):
        column = _PEERS if entry.contender in _PEERS else [entry.contender]
        return not entry.dropped and entry.median() <= _CLOSE * best(entries, entry.name, *column).median()

    race(entries, options.rounds, is_close)
    notes += [entry.failure for entry in entries if entry.failure]
    summary = table(
        ("workload", "batch", "torch", "best other loader", "Collator", "DataLoader", "speed-up"),
        [_summary(entries, name, workload) for name, workload in workloads.items()],
    )
    page = section("Synthetic workloads", _METHOD, summary, "\n".join(f"- {note}" for note in notes))
    return [entry.as_json() for entry in entries], page


def _summary(entries, name, workload):
    stock, plug_in, ours = (best(entries, name, each) for each in ("torch", "plug-in", "drop-in"))
    peer = best(entries, name, *_PEERS)
    if ours and stock and workload.target:
        goals.at_least(f"{name}, over torch", stock.median() / ours.median(), workload.target)
    if ours and peer and workload.peer_target:
        goals.at_least(f"{name}, over the best peer", peer.median() / ours.median(), workload.peer_target)
    cells = [ms(entry.median()) if entry else "" for entry in (stock, peer, plug_in, ours)]
    if peer:
        cells[1] += f" ({CONTENDERS[peer.contender].title})"
    speed_up = times(stock.median() / ours.median()) if stock and ours else ""
    return [f"`{name}`: {workload.about}", f"{workload.batch_size:,}", *cells, speed_up]
