"""Saves how far an epoch has come.

The order is not stored: a resume runs the sampler again. Each worker's generators and its dataset's state
are stored as its last delivered batch left them.
"""

import pickle
from typing import Any

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.fetch.counts import counts_of
from slabloader.loader.fetch.dataset_state import DatasetState
from slabloader.loader.progress import Cursor, DatasetSnapshot, Epoch, Progress, WorkerState
from slabloader.loader.sampling.index_sources import fingerprint, plain_indices
from slabloader.loader.sampling.order import Order, length_of
from slabloader.loader.sampling.randomness import GLOBALS
from slabloader.loader.sampling.shards import shard_of
from slabloader.loader.state.format import encode_random, encode_worker, seal
from slabloader.loader.state.read_ahead import Checkpoint


def shape_of(config: Config, order: Order) -> dict[str, Any]:
    batch_size = config.batch_size or getattr(order.sampler, "batch_size", None)
    return {
        "stream": config.is_stream,
        "length": length_of(config.dataset),
        "batch_size": batch_size if type(batch_size) is int else None,
        "drop_last": config.drop_last,
        "batches": length_of(order.sampler) if order.knows_length and not config.is_stream else None,
    }


def save(config: Config, order: Order, epoch: Epoch | None, caller: Checkpoint | None) -> dict[str, Any]:
    now = order.generators.snapshot()
    used = set(GLOBALS)  # Only those that the loader itself draws from are saved.
    if epoch is not None:
        before = epoch.failure.random if epoch.failure else epoch.before_unfinished_batch or {}
        now |= {name: before[name] for name in GLOBALS if name in before}
        now |= epoch.order.generators.private()
        if epoch.start.seeds is not None:
            used = set()
        elif config.workers:
            used = {*epoch.start.before_iter, *epoch.source.before_draw}
            used |= {"torch"} if order.generator is None else set()
    sampler = (epoch and epoch.source.state) or order.state()
    sampler_now = sampler.now()
    # Workers start from the trainer's copy of the dataset, whose state_dict() may fail outside one.
    dataset = DatasetState(config, lambda _: None).of_trainer() if config.workers or epoch is None else None
    return seal(
        {
            "shape": shape_of(config, order),
            "rank": config.rank,
            "world_size": order.world_size(),
            "random": encode_random({name: now[name] for name in now if name in used or name not in GLOBALS}),
            "sampler": sampler_now,
            "sampler_cut_short": epoch is not None and epoch.is_cut_short,
            "dataset": dataset and pickle.loads(dataset)[0],
            "epoch": epoch and _save_epoch(epoch, caller, sampler_now),
            "other_ranks": [],
        }
    )


def _save_epoch(epoch: Epoch, caller: Checkpoint | None, sampler_now: Any) -> dict[str, Any]:
    config, start, source = epoch.config, epoch.start, epoch.source
    finished = caller.epoch_is_over if caller else epoch.is_over
    progress = epoch.failure.before if epoch.failure else epoch.progress
    if caller and not finished:
        progress = (progress, epoch.previous, epoch.earlier)[caller.batches_held]
    workers = progress.workers if not finished or config.persistent or not config.workers else ()
    if not config.workers and progress is epoch.progress and not epoch.dataset_lacks_state:
        workers = (_as_it_is_now(epoch),)
    position, shard = progress.undelivered(0), shard_of(epoch.order.sampler)
    has_no_state = not (sampler_now and sampler_now["samplers"])
    counts = [*map(counts_of, epoch.order.own_layers())] if finished and has_no_state else []
    return {
        "number": start.number,
        "finished": finished,
        "workers": config.workers,
        "in_order": config.in_order or not config.workers,
        "base_seed": start.base_seed,
        "datapipe_seed": start.datapipe_seed,
        "sampler_epoch": start.sampler_epoch,
        "after_cut_short": start.after_cut_short,
        "shard": shard and list(shard._replace(offset=start.offset)),
        "before_iter": encode_random({} if finished else start.before_iter),
        "before_draw": encode_random({} if finished else source.before_draw),
        "asked": source.asked,
        "position": position,
        "beyond": sorted({*range(position, progress.frontier)} - {*progress.gaps}),
        "samples": progress.samples,
        "bad_samples": progress.bad_samples,
        "turn": progress.turn,
        "places": [encode_worker(worker, config.is_stream) for worker in workers],
        "fingerprint": None if finished else fingerprint(source, progress.frontier - 1),
        "fingerprint_at": progress.frontier - 1,
        **({"sizes": [list(each) for each in source.sizes]} if len(source.sizes) > 1 else {}),
        **({"seeds": list(start.seeds), "samples_before": source.position(position)} if start.seeds else {}),
        **({"counts": counts} if any(counts) else {}),
        **_save_sampler(epoch, progress, None if finished else sampler_now),
    }


def _save_sampler(epoch: Epoch, progress: Progress, now: Any) -> dict[str, Any]:
    """Stores a snapshot to replay from, and also the present state with the batches drawn ahead of it."""
    source, position = epoch.source, progress.undelivered(0)
    if now is None or source.state is None:
        return {"sampler": None, "sampler_ran_out": False, "pending": [], "snapshot": None, "spares": []}
    pending = [plain_indices(source.get(number)) for number in range(position, source.drawn)]
    is_exact = source.drawn and None not in pending and not (source.is_drawing or epoch.was_overtaken)
    last, spares = source.get(source.drawn - 1), plain_indices(source.spares_so_far)
    snapshot = source.state.snapshot_before(min(position, progress.frontier - 1))
    return {
        "sampler": now if is_exact else None,
        "sampler_ran_out": source.exhausted or (last is not None and epoch.order.ran_out_in(last)),
        "pending": pending if is_exact else [],
        "snapshot": snapshot
        and [snapshot.drawn, pickle.loads(snapshot.pickled), encode_random(snapshot.random)],
        "spares": spares or [],  # From its state, a sampler cannot give its first indices again.
    }


def _as_it_is_now(epoch: Epoch) -> WorkerState:
    """With no workers, the dataset is at hand, and between two batches it is exactly where the trainer is."""
    (worker,), fetcher = epoch.progress.workers, epoch.fetcher()
    cursor = worker.cursor
    if epoch.is_loading:
        return worker
    if fetcher is not None and fetcher.cursor in (None, cursor) and not cursor.ended:
        fetcher.take_snapshot()
        now = fetcher.generators.snapshot()
        random = {name: now.get(name, state) for name, state in worker.random.items()}
        return WorkerState(random, worker.opening_random, fetcher.cursor or cursor)
    dataset = DatasetState(epoch.config, messages.warn)
    if (cursor.ended or not epoch.config.is_stream) and (state := dataset.of_trainer()) is not None:
        latest = DatasetSnapshot(state, cursor.consumed, None, {})
        cursor = cursor._replace(latest=latest) if cursor.ended else Cursor(latest=latest, since=())
    return worker._replace(cursor=cursor)
