"""Begins an epoch from a state that was loaded."""

import zlib
from typing import Any

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.progress import START, Carryover, Epoch, Progress, WorkerState, begin_epoch
from slabloader.loader.sampling.order import EpochStart, Order, length_of
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot, differing
from slabloader.loader.sampling.seeds import Seeds
from slabloader.loader.sampling.shards import WholeOrder
from slabloader.loader.state.format import decode_random, decode_worker, is_in_mid_epoch
from slabloader.loader.state.load import Saved
from slabloader.loader.state.sampler_replay import replay_sampler, require_counts
from slabloader.loader.state.save import shape_of


def resume_epoch(config: Config, order: Order, saved: Saved) -> Epoch:
    now = order.generators.snapshot()
    random = saved.random_to_restore(now)
    epoch = _begin(config, order, saved, random)
    epoch.resumed_from = saved.once_more(
        {name: now[name] for name in saved.random if name in GLOBALS} | random
    )
    return epoch


def _begin(config: Config, order: Order, saved: Saved, random: Snapshot) -> Epoch:
    state, record = saved.own, saved.own["epoch"]
    if saved.is_foreign:  # The ranks' own seeds must stay apart.
        random = {name: random[name] for name in random if name not in GLOBALS and name in order.shuffling}
    if is_in_mid_epoch(state) and not _has_moved_on(order, saved):
        return _go_on(config, order, saved, random)
    order.generators.restore(random)
    # What was the end of an epoch may be the middle of one that is longer.
    has_as_many_ranks = state["world_size"] in (None, order.world_size())
    is_alike = has_as_many_ranks and state["shape"] == shape_of(config, order)
    cut_short = state["sampler_cut_short"] or not is_alike
    if state["sampler"] is not None and state["sampler"]["samplers"]:
        wanted = order.epoch()
        cut_short = order.state().restore_between_epochs(order.sampler, state["sampler"], cut_short)
        if wanted is not None and wanted > (order.epoch() or 0):  # The program has called set_epoch since.
            order.set_epoch(wanted)
    elif record is not None and "counts" in record:
        require_counts(order, record)
    number = 0 if record is None else record["number"] + 1
    carryover = Carryover(number, cut_short=cut_short, seeds=_seeds(saved))
    has_lasting_workers = not order.has_places and (config.persistent or not config.workers)
    if has_lasting_workers and record and record["places"] and "seeds" not in record:
        base_seed, workers = _inherit(config, saved)
        workers = tuple(map(_with_no_history, workers))
        carryover = carryover._replace(base_seed=base_seed if config.workers else None, workers=workers)
    return begin_epoch(config, order, carryover)


def _with_no_history(worker: WorkerState) -> WorkerState:
    """No worker replays an epoch that has ended, so a replacement for one of them must not either."""
    worker = worker.for_next_epoch()
    if (previous := worker.cursor.previous) is None:
        return worker
    return worker._replace(cursor=worker.cursor._replace(previous=previous._replace(opening=None)))


def _with_one_more_task(worker: WorkerState) -> WorkerState:
    """A worker whose stream had ended may have to read it too, or it would be an epoch behind the others."""
    cursor = worker.cursor
    return worker._replace(cursor=cursor._replace(ended=False, had_ended=True)) if cursor.ended else worker


def _has_moved_on(order: Order, saved: Saved) -> bool:
    """Whether the program has called set_epoch for a later epoch than the saved one."""
    record, now = saved.own["epoch"], order.epoch()
    if now is None or record["sampler_epoch"] is None or now <= record["sampler_epoch"]:
        return False
    return now != saved.sampler_epoch_at_load or record["position"] == length_of(order.sampler)


def _seeds(saved: Saved) -> Seeds | None:
    return tuple((saved.own["epoch"] or {}).get("seeds", ())) or None


def _inherit(config: Config, saved: Saved) -> tuple[int, tuple[WorkerState, ...]]:
    """Returns the base seed, and each worker's state."""
    record = saved.own["epoch"]
    if "seeds" in record:
        return record["base_seed"], (START,)
    workers = tuple(map(decode_worker, record["places"]))
    if record["workers"] == config.workers and not saved.is_foreign:
        return record["base_seed"], workers
    origin = "another rank" if saved.is_foreign else f"a loader with num_workers={record['workers']}"
    messages.warn(
        f"This loader state is from {origin}. The order of the samples holds, but random augmentations "
        "will differ from those of an unbroken run."
    )
    if saved.is_foreign or len(workers) != max(config.workers, 1):  # load() has seen that nothing is lost.
        workers = (START,) * max(config.workers, 1)
    elif config.workers or not config.is_stream:
        workers = tuple(each._replace(random={}) for each in workers)
    # The saved seed would repeat the augmentations of the epoch's first batches.
    rank = saved.shard.rank if saved.shard else config.rank
    place = record["number"], record["position"], rank
    return record["base_seed"] ^ zlib.crc32(repr(place).encode()), workers


def _go_on(config: Config, order: Order, saved: Saved, random: Snapshot) -> Epoch:
    record: dict[str, Any] = saved.own["epoch"]
    base_seed, workers = _inherit(config, saved)
    if config.is_stream and config.persistent:
        workers = tuple(map(_with_one_more_task, workers))
    if config.is_stream and record.get("older") == 1 and any(not each.cursor.latest for each in workers):
        messages.warn("This loader state has format version 1, with no checksum to confirm its stream by.")
    order.set_epoch(record["sampler_epoch"])
    start = EpochStart(
        record["number"],
        record["after_cut_short"],
        base_seed,
        record["datapipe_seed"],
        record["sampler_epoch"],
        decode_random(record["before_iter"]),
        seeds=_seeds(saved),
    )
    position, beyond, untouched = record["position"], record["beyond"], order.generators.snapshot()
    untouched = differing(untouched, order.generators.private())
    order.seed_epoch(start)
    try:
        if saved.shard is None:
            source = replay_sampler(order, record, saved.is_foreign)
            if start.seeds is not None:
                source.anchor(position, record["samples_before"])
        else:
            start.offset = saved.shard.offset
            source = order.source_of(iter(WholeOrder(order.sampler, None).batches(saved.shard)), None)
            position = position if saved.shard.ranks == record["shard"][0] else 0
            source.reach(position)
    finally:
        order.generators.restore(untouched | random)
    frontier = max(beyond, default=position - 1) + 1
    gaps = tuple(sorted({*range(position, frontier)} - {*beyond}))
    bad_samples, turn = 0 if saved.is_foreign else record["bad_samples"], record["turn"] % len(workers)
    return Epoch(
        config, order, start, source, Progress(frontier, gaps, record["samples"], bad_samples, turn, workers)
    )
