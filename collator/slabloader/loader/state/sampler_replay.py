"""Brings a sampler to where the saved loader had it, and says so if its order turns out different.

A replay, from the epoch's start or from a snapshot, leaves the sampler just as it was, and can be checked.
If the sampler's state shows that it does not repeat itself, as when it follows the loss, it goes on from
its last state, after the batches that were drawn ahead of that.
"""

import pickle
from collections.abc import Iterator
from typing import Any

from slabloader import messages
from slabloader.loader.sampling.index_sources import IndexSource, fingerprint
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.sampler_state import SamplerSnapshot
from slabloader.loader.sampling.stateful import is_same
from slabloader.loader.state.format import decode_random


def replay_sampler(order: Order, record: dict[str, Any], is_foreign: bool) -> IndexSource:
    last_state = None if is_foreign and record["snapshot"] else record["sampler"]
    if last_state is not None and record["snapshot"] is None:  # a replay has nothing to start from
        return _from_last_state(order, record)
    for source in _replays(order, record):
        is_repeated = record["fingerprint"] in (None, fingerprint(source, record["fingerprint_at"]))
        if is_repeated or is_foreign:
            break
    has_that_state = last_state is None or is_same(source.state and source.state.now(), last_state)
    if is_foreign and is_repeated and record["fingerprint"] is not None and record["snapshot"]:
        messages.warn(
            "The sampler's state is another rank's, and makes it give that rank's samples. If ranks are to "
            "have different ones, this rank's are lost: save and load a state on each rank."
        )
    elif not is_repeated and not is_foreign and (has_that_state or not _goes_on_alike(order, record)):
        messages.warn(
            "The sampler did not repeat its order, so the rest of this epoch may repeat or miss samples. "
            "Build the loader as it was, or give the sampler a state_dict() that holds its order or its "
            "seed."
        )
    return (
        source if last_state is None or (is_repeated and has_that_state) else _from_last_state(order, record)
    )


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
        if state is not None and source.state is not None:  # what the sampler shows now is from a trial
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


def _opened_at(order: Order, record: dict[str, Any], saved: Any, first: int) -> Any:
    order.generators.restore(decode_random(record["before_iter"]))
    state = order.state()
    return order.source_of(state.iterate(order.sampler, saved), state, first)


def _drawn_as_far(order: Order, source: IndexSource, record: dict[str, Any], generators: Any) -> IndexSource:
    source.forget(record["position"] - 1)
    source.sizes = [(number, position, size) for number, position, size in record.get("sizes", ())]
    source.inherit_spares(record["spares"], record["asked"])
    order.generators.restore(generators)
    source.reach(record["asked"])
    if record["position"]:
        source.before_draw = decode_random(record["before_draw"])
    return source
