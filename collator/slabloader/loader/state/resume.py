"""Saves how far an epoch has come, and begins one from there.

The order is not stored. The sampler is run again from the generators as they were when it first drew,
unless it has a state_dict of its own. Each worker's generators are stored as its last delivered batch
left them.
"""

import copy
import dataclasses
import zlib
from typing import Any

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.progress import START, Carryover, Epoch, EpochStart, Progress, WorkerState, begin_epoch
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.loader.sampling.order import Order, length_of
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot
from slabloader.loader.state.format import (
    decode_random,
    decode_worker,
    encode_random,
    encode_worker,
    is_in_mid_epoch,
    seal,
    verify,
)
from slabloader.loader.state.read_ahead import Checkpoint

_SHAPE_NAMES = {
    "stream": "IterableDataset",
    "length": "dataset length",
    "batch_size": "batch_size",
    "drop_last": "drop_last",
    "batches": "number of batches in an epoch",
}


def _shape(config: Config, order: Order) -> dict[str, Any]:
    batch_size = config.batch_size or getattr(order.sampler, "batch_size", None)
    return {
        "stream": config.is_stream,
        "length": length_of(config.dataset),
        "batch_size": batch_size if type(batch_size) is int else None,
        "drop_last": config.drop_last,
        "batches": length_of(order.sampler) if order.knows_length and not config.is_stream else None,
    }


def _fingerprint(source: IndexSource, position: int) -> int | None:
    """Of the last delivered batch, to tell whether a sampler has repeated its order."""
    indices: Any = source.get(position - 1) if 0 < position <= source.drawn else None
    values = _plain(indices)
    return None if values is None else zlib.crc32(repr(values if type(values) is list else [values]).encode())


def _plain_spares(spares: list[Any]) -> list[Any]:
    """A sampler that goes on from its own state cannot give the epoch's first indices again."""
    values = _plain(spares)
    return values if values and list not in map(type, values) else []


def _plain(indices: Any) -> Any:
    """As ints, strings and lists of them. None if there is anything else."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(indices, list | tuple | range):
        values = [value if type(value) is int else _plain(value) for value in indices]
        return None if None in values else values
    return indices if type(indices) in (int, str) else None


def save(config: Config, order: Order, epoch: Epoch | None, caller: Checkpoint | None) -> dict[str, Any]:
    now = order.generators.snapshot()
    if epoch is not None:
        now |= epoch.failure.random if epoch.failure else epoch.before_unfinished_batch or {}
    # Of the trainer's global generators, only those that the loader itself draws from.
    used = set(GLOBALS)
    if config.workers and epoch is not None:
        used = {*epoch.start.before_iter, *epoch.source.before_draw}
        used |= {"torch"} if order.generator is None else set()
    state = {
        "shape": _shape(config, order),
        "rank": config.rank,
        "random": encode_random({name: now[name] for name in now if name in used or name not in GLOBALS}),
        "sampler": order.state(),
        "epoch": epoch and _save_epoch(epoch, caller),
        "other_ranks": [],
    }
    if order.state_error and epoch is not None:
        messages.warn(f"The sampler's state_dict() failed, so it is saved without. {order.state_error}")
    return seal(state)


def _save_epoch(epoch: Epoch, caller: Checkpoint | None) -> dict[str, Any]:
    config, start, source = epoch.config, epoch.start, epoch.source
    failure = epoch.failure
    finished = caller.epoch_is_over if caller else epoch.is_over
    progress = failure.before if failure else epoch.progress
    if caller and not finished:
        progress = (progress, epoch.previous, epoch.earlier)[caller.batches_held]
    position = progress.undelivered(0)
    keeps_places = not finished or config.persistent or not config.workers
    sampler = None if finished else source.sampler_state(position)
    last = source.get(position - 1) if sampler is not None and position else None
    return {
        "number": start.number,
        "finished": finished,
        "workers": config.workers,
        "base_seed": start.base_seed,
        "datapipe_seed": start.datapipe_seed,
        "sampler_epoch": start.sampler_epoch,
        "before_iter": encode_random({} if finished else start.before_iter),
        "before_draw": encode_random({} if finished else source.before_draw),
        "asked": source.asked,
        "position": position,
        "beyond": sorted({*range(position, progress.frontier)} - {*progress.gaps}),
        "samples": progress.samples,
        "bad_samples": progress.bad_samples,
        "turn": progress.turn,
        "places": [encode_worker(place, config.is_stream) for place in progress.workers if keeps_places],
        "sampler": copy.deepcopy(sampler),
        "sampler_ran_out": last is not None and epoch.order.ran_out_in(last),
        "spares": [] if sampler is None else _plain_spares(source.spares_so_far),
        "fingerprint": None if finished else _fingerprint(source, position),
    }


@dataclasses.dataclass(frozen=True)
class Saved:
    """A state that was checked, and waits for the next iter()."""

    given: dict[str, Any]
    own: dict[str, Any]  # this rank's part, or else another rank's
    random: Snapshot
    sampler_epoch_at_load: int | None

    def as_given(self) -> dict[str, Any]:
        return copy.deepcopy(self.given)


def load(state: Any, config: Config, order: Order, or_else: str) -> Saved | None:
    if isinstance(state, dict) and not state:
        return None
    verify(state)
    given = copy.deepcopy(dict(state))
    own = next((each for each in given["other_ranks"] if each["rank"] == config.rank), given)
    epoch, unfinished = own["epoch"], is_in_mid_epoch(own)
    for key, found in _shape(config, order).items():
        saved = own["shape"][key]
        may_differ = key in ("length", "batches") and own["rank"] != config.rank
        if saved != found and not may_differ and (unfinished or key != "batches"):
            raise ValueError(
                f"This loader state belongs to another loader: its {_SHAPE_NAMES[key]} is {saved}, but here "
                f"it is {found}. Build the loader as it was, or {or_else}."
            )
    if (
        config.is_stream
        and unfinished
        and epoch["position"]
        and len(epoch["places"]) != max(config.workers, 1)
    ):
        raise ValueError(
            f"This stream was saved in mid-epoch with num_workers={epoch['workers']}, and each worker has "
            f"its own place in it. Resume with that many, not {config.workers}, or {or_else}."
        )
    # A global generator that the program has restored by itself is the program's business from here on.
    now, random = order.generators.snapshot(), decode_random(own["random"])
    random = {name: state for name, state in random.items() if name not in GLOBALS or state != now[name]}
    return Saved(given, own, random, order.epoch())


def resume_epoch(config: Config, order: Order, saved: Saved) -> Epoch:
    state, record = saved.own, saved.own["epoch"]
    is_foreign = state["rank"] != config.rank
    random = saved.random
    if is_foreign:  # the ranks' own seeds must stay apart
        random = {name: random[name] for name in random if name not in GLOBALS and name in order.shuffling}
    if is_in_mid_epoch(state) and not _has_moved_on(order, saved):
        return _go_on(config, order, record, random, is_foreign)
    order.generators.restore(random)
    if state["sampler"] is not None:
        order.load_state(state["sampler"], may_be_spent=True)
    if record is None:
        return begin_epoch(config, order, Carryover())
    if not record["places"] or (config.workers and not config.persistent):
        return begin_epoch(config, order, Carryover(record["number"] + 1))
    base_seed, places = _inherit(config, record, is_foreign)
    return begin_epoch(
        config, order, Carryover(record["number"] + 1, base_seed if config.workers else None, places)
    )


def _has_moved_on(order: Order, saved: Saved) -> bool:
    """Whether the program has called set_epoch for a later epoch than the saved one."""
    record, now = saved.own["epoch"], order.epoch()
    if now is None or record["sampler_epoch"] is None or now <= record["sampler_epoch"]:
        return False
    return now != saved.sampler_epoch_at_load or record["position"] == length_of(order.sampler)


def _inherit(config: Config, record: dict[str, Any], is_foreign: bool) -> tuple[int, tuple[WorkerState, ...]]:
    """The base seed, and each worker's place."""
    places = tuple(map(decode_worker, record["places"]))
    if record["workers"] == config.workers and not is_foreign:
        return record["base_seed"], places
    origin = "another rank" if is_foreign else f"a loader with num_workers={record['workers']}"
    messages.warn(
        f"This loader state is from {origin}. The order of the samples holds, but random augmentations "
        "will differ from those of an unbroken run."
    )
    if config.is_stream and not record["finished"] and len(places) == max(config.workers, 1):
        cursors = [
            place.cursor._replace(state=None, ended=False) if is_foreign else place.cursor for place in places
        ]
        places = tuple(START._replace(cursor=cursor) for cursor in cursors)
    else:
        places = (START,) * max(config.workers, 1)
    # The saved seed would repeat the augmentations of the epoch's first batches.
    salt = zlib.crc32(repr((record["number"], record["position"], config.rank)).encode())
    return record["base_seed"] ^ salt, places


def _go_on(config: Config, order: Order, record: dict[str, Any], random: Snapshot, is_foreign: bool) -> Epoch:
    base_seed, places = _inherit(config, record, is_foreign)
    position, before_iter = record["position"], decode_random(record["before_iter"])
    order.set_epoch(record["sampler_epoch"])
    source = _replay(order, record, before_iter, random)
    stateless = record["sampler"] is None
    if stateless and not is_foreign and record["fingerprint"] not in (None, _fingerprint(source, position)):
        messages.warn(
            "The sampler did not repeat its order, so the rest of this epoch may repeat or miss samples. "
            "Build the loader as it was, or give the sampler state_dict() and load_state_dict()."
        )
    if any(
        place.cursor.consumed and place.cursor.state is None and not place.cursor.ended for place in places
    ):
        messages.warn(
            "The stream is read again up to where it stopped, since no state of its own was saved for this "
            "rank. Give it state_dict() and load_state_dict() to avoid that."
        )
    start = EpochStart(
        record["number"], base_seed, record["datapipe_seed"], record["sampler_epoch"], before_iter
    )
    bad_samples, turn = 0 if is_foreign else record["bad_samples"], record["turn"] % len(places)
    frontier = max(record["beyond"], default=position - 1) + 1
    gaps = tuple(sorted({*range(position, frontier)} - {*record["beyond"]}))
    progress = Progress(frontier, gaps, record["samples"], bad_samples, turn, places)
    return Epoch(config, order, start, source, progress)


def _replay(order: Order, record: dict[str, Any], before_iter: Snapshot, random: Snapshot) -> IndexSource:
    """Draws as far as the saved loader had, and leaves the generators as it had them."""
    generators, position, sampler = order.generators, record["position"], record["sampler"]
    untouched, before_draw = generators.snapshot(), decode_random(record["before_draw"])
    try:
        generators.restore(before_iter)
        source = order.open(0 if sampler is None else position, sampler, record["sampler_ran_out"])
        source.forget(position - 1)
        source.inherit_spares(record["spares"], record["asked"])
        generators.restore(before_draw)
        source.reach(record["asked"])
        if position:
            source.before_draw = before_draw
    finally:
        generators.restore({**untouched, **random})
    return source
