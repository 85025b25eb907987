"""What training frameworks need beyond a plain loader. They reach it through `loader.hooks` alone."""

from slabloader.integrations.accelerate_rebuilds import WorkerInitFn
from slabloader.integrations.lightning import LightningHooks
from slabloader.integrations.registry import ConstructionNotice, DropInHooks
from slabloader.integrations.streams import (
    HuggingFaceStreams,
    StreamsWithOwnLoader,
    WebDatasetStreams,
    make_loaded_states_last_one_iter,
)
from slabloader.loader import hooks
from slabloader.loader.dataloader import DataLoader


def register() -> None:
    """It imports no framework."""
    hooks.REGISTERED[:] = [LightningHooks(), DropInHooks()]
    hooks.RECOGNISERS[:] = [
        StreamsWithOwnLoader.recognise,
        HuggingFaceStreams.recognise,
        WebDatasetStreams.recognise,
    ]
    hooks.BEFORE_LOAD[:] = [make_loaded_states_last_one_iter]
    DataLoader.worker_init_fn = WorkerInitFn()  # type: ignore[assignment]
    notice = ConstructionNotice(DataLoader.check_worker_number_rationality)
    DataLoader.check_worker_number_rationality = notice  # type: ignore[method-assign, assignment]
