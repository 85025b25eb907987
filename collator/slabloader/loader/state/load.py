"""Checks that a state fits the loader. One that would lose or repeat samples is refused."""

import dataclasses
import itertools
from typing import Any

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.fetch.dataset_state import DatasetState, keeps_state
from slabloader.loader.fetch.stream_support import support_for
from slabloader.loader.progress import Cursor
from slabloader.loader.sampling.index_sources import ArraySource, fingerprint_of
from slabloader.loader.sampling.order import Order, length_of
from slabloader.loader.sampling.randomness import GLOBALS, Generators, Snapshot
from slabloader.loader.sampling.sampler_state import STATELESS_NOW
from slabloader.loader.sampling.shards import Shard, WholeOrder, shard_of
from slabloader.loader.sampling.stateful import copy_of, is_same
from slabloader.loader.state.format import decode_random, is_in_mid_epoch, upgraded, verify
from slabloader.loader.state.reseeding import reseeded
from slabloader.loader.state.save import shape_of

_SHAPE_NAMES = {
    "stream": "IterableDataset",
    "length": "dataset length",
    "batch_size": "batch_size",
    "drop_last": "drop_last",
    "batches": "number of batches in an epoch",
}


@dataclasses.dataclass(frozen=True)
class Saved:
    """A state that was checked, and waits for the next iter()."""

    given: dict[str, Any]
    own: dict[str, Any]  # This is this rank's part, or else another rank's.
    is_foreign: bool
    shard: Shard | None  # With one, the rest of the epoch is cut from a DistributedSampler's whole order.
    random: Snapshot
    sampler_epoch_at_load: int | None
    random_at_load: Snapshot  # These are the global generators that a resume may set, as the load found them.

    def random_to_restore(self, now: Snapshot) -> Snapshot:
        """A global generator that the program has restored or seeded by itself is the program's business."""
        ours = self.random_at_load.keys() - reseeded(self.random_at_load, now)
        return {name: state for name, state in self.random.items() if name not in GLOBALS or name in ours}

    def once_more(self, used: Snapshot) -> "Saved":
        """Returns the state for a later iter(), with the generators that this one has gone on from."""
        at_load = {name: used[name] for name in used if name in GLOBALS}
        return dataclasses.replace(self, random=used, random_at_load=at_load)

    def as_given(self) -> dict[str, Any]:
        return copy_of(self.given)  # type: ignore[no-any-return]


def load(state: Any, config: Config, order: Order, or_else: str, may_reshard: bool) -> Saved | None:
    if isinstance(state, dict) and not state:
        return None
    verify(state)
    given = copy_of(dict(state))
    own = upgraded(next((each for each in given["other_ranks"] if each["rank"] == config.rank), given))
    record, here = own["epoch"], shard_of(order.sampler)
    there = Shard(*record["shard"]) if record and record["shard"] and here else None
    is_foreign = own["rank"] != config.rank or bool(there and here and there.rank != here.rank)
    is_resharded = bool(there and here and there.ranks != here.ranks and may_reshard)
    _check_shape(own, shape_of(config, order), is_foreign, is_resharded, or_else)
    shard = None
    if is_in_mid_epoch(own):
        if (seeding := "sample" if "seeds" in record else "torch") != config.seeding:
            raise ValueError(
                f'This loader state was saved in mid-epoch with seeding="{seeding}", and this loader has '
                f'seeding="{config.seeding}", which gives another order. Resume with seeding="{seeding}", '
                f"or {or_else}."
            )
        if record["position"] or record["beyond"]:
            _check_places(own, config, order, is_foreign, is_resharded, or_else)
        if there and here and (is_foreign or is_resharded or there.offset):
            shard = _shard(record, order, there, here, or_else)
    state = own["sampler"]
    if state is not None and state["samplers"] and not order.state().fits(state):
        raise ValueError(STATELESS_NOW.format(or_else))
    if is_foreign and not (shard or (here and not is_in_mid_epoch(own))):
        _check_other_rank(own, config, order, or_else)
    if record is not None and not (config.is_stream and config.stream_resume == "restart"):
        _check_own_loader(own, config, or_else)
        _check_datasets_states(own, config, is_foreign, or_else)
    if own["dataset"] is not None and not is_foreign and keeps_state(config):
        # This is done at once, so that what the program then tells the dataset, such as its epoch, holds.
        DatasetState(config, messages.warn).restore_trainers(own["dataset"])
    now, random = order.generators.snapshot(), decode_random(own["random"])
    at_load = {name: now[name] for name in random if name in GLOBALS and random[name] != now[name]}
    return Saved(given, own, is_foreign, shard, random, order.epoch(), at_load)


def _check_shape(
    own: dict[str, Any], shape: dict[str, Any], is_foreign: bool, is_resharded: bool, or_else: str
) -> None:
    may_differ = {"batch_size", "batches"} if is_resharded else set()
    if is_foreign and not (own["epoch"] and own["epoch"]["shard"]):
        may_differ |= {"length", "batches"}
    if not is_in_mid_epoch(own):
        may_differ.add("batches")
    for key, found in shape.items():
        if own["shape"][key] != found and key not in may_differ:
            raise ValueError(
                f"This loader state belongs to another loader: its {_SHAPE_NAMES[key]} is "
                f"{own['shape'][key]}, but here it is {found}. Build the loader as it was, or {or_else}."
            )


def _check_places(
    own: dict[str, Any], config: Config, order: Order, is_foreign: bool, is_resharded: bool, or_else: str
) -> None:
    """These checks apply only to an epoch of which batches were delivered."""
    record = own["epoch"]
    if config.is_stream and config.stream_resume == "restart":
        return
    if config.is_stream and len(record["places"]) != max(config.workers, 1):
        raise ValueError(
            f"This stream was saved in mid-epoch with num_workers={record['workers']}, and each worker has "
            f"its own place in it. Resume with that many, not {config.workers}, or {or_else}."
        )
    world_size = order.world_size()
    is_unshared = order.replicas() is None and ArraySource.can_stand_for(order.sampler)
    if own["world_size"] not in (None, world_size) and not (is_resharded or is_unshared):
        raise ValueError(
            f"This loader state was saved in mid-epoch with a world size of {own['world_size']}, and here it "
            f"is {world_size}. Only under a DistributedSampler can the rest of an epoch be shared out "
            f"anew. Resume with {own['world_size']} ranks, or {or_else}."
        )
    if (is_foreign or is_resharded) and not record["in_order"]:
        raise ValueError(
            "This loader state was saved with in_order=False, so it does not tell which batches the other "
            f"ranks had delivered. Give each rank its own state, at the same world size, or {or_else}."
        )


def _check_other_rank(own: dict[str, Any], config: Config, order: Order, or_else: str) -> None:
    """Nothing of this rank's was saved to compare with, so its order must follow from its position alone."""
    record = own["epoch"]
    has_begun = is_in_mid_epoch(own) and bool(record["position"])
    if record is None:
        return
    if config.is_stream:
        fits, what = not has_begun or config.stream_resume == "restart", "stream"
    else:
        has_its_own = own["sampler"] is not None or bool(order.shuffling)
        fits, what = not has_its_own and (not has_begun or _has_a_fixed_order(order, record)), "order"
    if not fits:
        raise ValueError(
            f"This loader state is rank {own['rank']}'s, and does not tell where this rank was in its own "
            f"{what}, so samples would be lost and repeated. Save and load a state on each rank, or "
            f"{or_else}. Under a DistributedSampler, one rank's state serves all."
        )


def _has_a_fixed_order(order: Order, record: dict[str, Any]) -> bool:
    if record["before_iter"] or record["before_draw"]:
        return False
    generators, count = Generators(order.generators.own), length_of(order.sampler) or record["position"]
    random = generators.snapshot()
    try:  # It runs to its end, where some count their epochs.
        one, other = ([*map(fingerprint_of, itertools.islice(order.sampler, count + 1))] for _ in range(2))
    finally:
        generators.restore(random)
    return one == other


def _check_own_loader(own: dict[str, Any], config: Config, or_else: str) -> None:
    if not config.is_stream or (support := support_for(config.dataset)).own_loader is None:
        return
    # In mid-epoch, a replay confirms the count. Workers that end with their epoch have none.
    if support.workers_meet or (not is_in_mid_epoch(own) and own["epoch"]["places"]):
        raise ValueError(
            "This stream counts its own epochs, and gives that state only to its library's loader, so it "
            f"would begin again at its first. To resume it, use {support.own_loader}, or {or_else}."
        )


def _check_datasets_states(own: dict[str, Any], config: Config, is_foreign: bool, or_else: str) -> None:
    """A worker's state must go to the same worker of the same rank, unless loading has not changed it."""
    record, goes_on = own["epoch"], is_in_mid_epoch(own)
    if config.is_stream and (goes_on or support_for(config.dataset).repeats):
        return  # The stream's place is confirmed when it is read.
    cursors = [each["cursor"].get("previous", each["cursor"]) for each in record["places"]]
    for failure in filter(None, (Cursor(failure=each.get("failure")).lost_state() for each in cursors)):
        raise ValueError(
            f"This loader state lacks the dataset's own, whose state_dict() had failed with {failure}. "
            f"Mend that method, and {or_else}."
        )
    states = [each["latest"][0][0] for each in cursors if "latest" in each]
    is_carried = goes_on or config.persistent or not config.workers
    if not any(each is not None for each in states):
        return
    if keeps_state(config):
        if is_carried and not is_foreign and len(cursors) == max(config.workers, 1):
            return
        at_first = config.dataset.state_dict() if own["dataset"] is None else own["dataset"]
        if all(is_same(each, at_first) for each in states):
            return
    way = f"Resume with num_workers={record['workers']}"
    if record["workers"] and not is_carried:
        way += " and persistent_workers=True"
    if is_foreign:
        way = "Save and load a state on each rank"
    elif not keeps_state(config):
        way = "Give the dataset the state_dict() and load_state_dict() that it had"
    raise ValueError(
        "This loader state holds the dataset's own state for each worker, and this loader has no place for "
        f"those, so samples could be lost or repeated. {way}, or {or_else}."
    )


def _shard(record: dict[str, Any], order: Order, there: Shard, here: Shard, or_else: str) -> Shard | None:
    whole, position = WholeOrder(order.sampler, record["sampler_epoch"]), record["position"]
    if not whole.is_dealt_in_turn():
        if there.ranks == here.ranks and not there.offset:
            return None
        raise ValueError(
            f"This loader state was saved in mid-epoch by {there.ranks} ranks, and this sampler does not "
            f"deal its samples out as DistributedSampler does. Resume with that many, or {or_else}."
        )
    last = whole.batches(there)[position - 1 : position]
    if position and record["fingerprint"] not in (None, last and fingerprint_of(last[0])):
        raise ValueError(
            "This DistributedSampler does not give the order of the saved epoch, so samples would be lost "
            f"and repeated. Give it the seed and the shuffle that it had, or {or_else}."
        )
    done = 0 if there.ranks == here.ranks else position * there.batch_size * there.ranks
    return here._replace(offset=there.offset + done)
