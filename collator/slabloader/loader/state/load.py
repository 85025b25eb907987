"""Checks that a state fits the loader. One that would lose or repeat samples is refused."""

import dataclasses
import pickle
from typing import Any

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.fetch.dataset_state import DatasetGenerators, DatasetState, keeps_state
from slabloader.loader.sampling.index_sources import ArraySource, fingerprint_of
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot
from slabloader.loader.sampling.sampler_state import STATELESS_NOW
from slabloader.loader.sampling.shards import Shard, WholeOrder, shard_of
from slabloader.loader.sampling.stateful import copy_of
from slabloader.loader.state.format import decode_random, is_in_mid_epoch, upgraded, verify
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
    own: dict[str, Any]  # this rank's part, or else another rank's
    is_foreign: bool
    shard: Shard | None  # set if the rest of the epoch is cut from the whole order of a DistributedSampler
    random: Snapshot
    sampler_epoch_at_load: int | None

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
        if is_in_mid_epoch(own):
            raise ValueError(STATELESS_NOW.format(or_else))
        messages.warn(
            "This loader state was saved with another kind of sampler, so this loader's sampler starts "
            "afresh. To go on from the saved sampler's state, build the loader as it was."
        )
        own = own | {"sampler": None}
    _restore_trainers_dataset(own["dataset"], config, is_foreign)
    # A global generator that the program has restored by itself is the program's business from here on.
    now, random = order.generators.snapshot(), decode_random(own["random"])
    random = {name: state for name, state in random.items() if name not in GLOBALS or state != now[name]}
    return Saved(given, own, is_foreign, shard, random, order.epoch())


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
    """For an epoch of which batches were delivered."""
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


def _restore_trainers_dataset(state: Any, config: Config, is_foreign: bool) -> None:
    """At once, so that what the program then tells the dataset, such as its epoch, comes on top."""
    if state is not None and not is_foreign and keeps_state(config):
        DatasetState(config, messages.warn).restore_trainers(
            pickle.dumps((state, None)), DatasetGenerators(config)
        )
