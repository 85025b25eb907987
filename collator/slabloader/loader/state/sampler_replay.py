"""Brings a sampler to where the saved loader had it, and raises if its order turns out different.

A replay, from the epoch's start or from a snapshot, leaves the sampler just as it was, and can be checked.
If the sampler's state shows that it does not repeat itself, as when it follows the loss, it goes on from
its last state, after the batches that were drawn ahead of that.
"""

import copy
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

import slabwatch
from slabloader.introspect.checksum_v2 import checksum_v2
from slabloader.loader.fetch.counts import counts_of, lost_count
from slabloader.loader.sampling.index_sources import (
    IndexSource,
    SamplerSource,
    fingerprint,
    fingerprint_of,
    plain_indices,
)
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.randomness import Generators, Snapshot
from slabloader.loader.sampling.sampler_state import SamplerDict, SamplerSnapshot
from slabloader.loader.sampling.stateful import attribute, is_same
from slabloader.loader.state.format import decode_random

_BATCHES_PER_BEAT = 256
_UNCONFIRMED = (
    "The sampler did not repeat the order of the saved epoch, so to go on would lose or repeat samples. "
    "Build the loader as it was. A sampler that counts its own epochs, or shuffles with no seed, needs a "
    "state_dict() that holds its order or its seed. To start afresh, call load_state_dict({})."
)
_UNREADABLE = (
    "Nothing in the sampler's indices can be compared, so the order of the saved epoch cannot be confirmed. "
    "Have it give numbers, text or tuples of those. To start afresh, call load_state_dict({})."
)


def replay_sampler(order: Order, record: dict[str, Any], is_foreign: bool) -> IndexSource:
    """Another rank's state comes here only for a sampler whose order is fixed."""
    if is_foreign:
        return next(_replays(order, record))
    last_state = record["sampler"]
    if last_state is not None and record["snapshot"] is None:  # A replay has nothing to start from.
        return _from_last_state(order, record)
    if record["fingerprint"] == 0:
        raise RuntimeError(_UNREADABLE)
    for source in _replays(order, record):
        if is_repeated := _is_repeated(source, record):
            break
    has_that_state = last_state is None or is_same(source.state and source.state.now(), last_state)
    if not is_repeated and (has_that_state or not _goes_on_alike(order, record)):
        raise RuntimeError(_UNCONFIRMED)
    return source if is_repeated and has_that_state else _from_last_state(order, record)


def require_counts(order: Order, record: dict[str, Any]) -> None:
    """Refuses a sampler with no state whose count of epochs would start over, and change its order."""
    layers = order.own_layers()
    lost = [
        (at, name, saved)
        for at, (layer, counts) in enumerate(zip(layers, record["counts"], strict=False))
        for name, saved in counts.items()
        if counts_of(layer).get(name, saved) != saved
    ]
    if not lost:
        return
    (one, after_one), (other, after_other) = _two_trial_epochs(order, layers, record["asked"] + 1)
    for at, name, saved in lost:
        if one != other and after_one[at].get(name) != after_other[at].get(name):
            raise RuntimeError(lost_count("sampler", name, saved))


def _two_trial_epochs(order: Order, layers: list[Any], most: int) -> list[tuple[int, list[dict[str, int]]]]:
    """Returns a hash of each one's order, and the counts after it. The samplers' attributes are put back."""
    generators, found = Generators(order.generators.own), []
    tables = [table for layer in layers if type(table := attribute(layer, "__dict__")) is dict]
    random, kept = generators.snapshot(), [dict(table) for table in tables]
    try:
        for table in tables:  # Many shuffle in place.
            table.update({name: copy.copy(v) for name, v in table.items() if type(v) in (list, np.ndarray)})
        for _ in range(2):
            generators.restore(random)
            batches = tuple(map(fingerprint_of, itertools.islice(order.sampler, most)))
            found.append((hash(batches), [*map(counts_of, layers)]))
            slabwatch.heartbeat()
    finally:
        generators.restore(random)
        for table, before in zip(tables, kept, strict=True):
            table.clear()
            table.update(before)
    return found


def _is_repeated(source: IndexSource, record: dict[str, Any]) -> bool:
    if record["fingerprint"] in (None, found := fingerprint(source, number := record["fingerprint_at"])):
        return True
    if "older" not in record or found is None or plain_indices(source.get(number)) is not None:
        return False
    return bool(checksum_v2(source.get(number)) == record["fingerprint"])


def _goes_on_alike(order: Order, record: dict[str, Any]) -> bool:
    """Whether its last state fixes what comes next."""
    fingerprints, random = set(), order.generators.snapshot()
    for _ in range(2):
        source = _opened_at(order, record, record["sampler"], 0)
        order.generators.restore(random)
        source.reach(1)
        fingerprints.add(fingerprint(source, 0))
    return len(fingerprints) == 1


def _replays(order: Order, record: dict[str, Any]) -> Iterator[IndexSource]:
    before_draw = decode_random(record["before_draw"])
    drawn, state, random = record["snapshot"] or (0, None, {})
    if not drawn:
        if state is not None:
            order.state().restore_between_epochs(order.sampler, state, record["after_cut_short"])
        order.generators.restore(decode_random(record["before_iter"]))
        source = order.open()
        if state is not None and source.state is not None:  # What the sampler shows now is from a trial.
            source.state.snapshots[:] = [SamplerSnapshot(0, pickle.dumps(state), {})]
        yield _drawn_as_far(order, source, record, before_draw)
        return
    # It may shuffle once, as it starts, or draw as it goes.
    for generators in (before_draw, decode_random(random)):
        source = _opened_at(order, record, state, drawn)
        assert source.state is not None
        source.state.snapshots.append(SamplerSnapshot(drawn, pickle.dumps(state), decode_random(random)))
        yield _drawn_as_far(order, source, record, generators)


def _from_last_state(order: Order, record: dict[str, Any]) -> IndexSource:
    position, pending = record["position"], record["pending"]
    if record["sampler_ran_out"]:
        state = order.state()
        state.restore_between_epochs(order.sampler, record["sampler"], cut_short=False)
        source = order.source_of(iter(()), state, position)
    else:
        source = _opened_at(order, record, record["sampler"], position)
    source.take_over(pending)
    return _drawn_as_far(order, source, record, decode_random(record["before_draw"]))


def _opened_at(order: Order, record: dict[str, Any], saved: SamplerDict | None, first: int) -> SamplerSource:
    order.generators.restore(decode_random(record["before_iter"]))
    state = order.state()
    return order.source_of(state.iterate(order.sampler, saved), state, first)


def _drawn_as_far(order: Order, source: IndexSource, record: dict[str, Any], random: Snapshot) -> IndexSource:
    source.forget(record["position"] - 1)
    source.sizes = [(number, position, size) for number, position, size in record.get("sizes", ())]
    source.inherit_spares(record["spares"], record["asked"])
    order.generators.restore(random)
    for count in range(source.asked + 1, record["asked"], _BATCHES_PER_BEAT):
        source.reach(count)
        slabwatch.heartbeat()
    source.reach(record["asked"])
    if record["position"]:
        source.before_draw = decode_random(record["before_draw"])
    return source
