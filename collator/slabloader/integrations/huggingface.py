"""Keeps the drop-in where accelerate, or the Trainer of transformers, would rebuild it as torch's.

accelerate wraps a stock loader that it builds from ours, with the sharding in its sampler or dataset.
We let it, and then put a drop-in with the same arguments in that loader's place. Every private name of
accelerate is in this file.
"""

import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch.utils.data
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, DataLoaderShard, SkipBatchSampler

from slabloader import messages
from slabloader.integrations.accelerate_notice import warn_of_repeats
from slabloader.loader.dataloader import DataLoader
from slabloader.loader.hooks import Checkpoint, choose_seeding, runtime_of

_OPTIONS = [
    name
    for name in inspect.signature(DataLoader.__init__).parameters
    if name not in inspect.signature(torch.utils.data.DataLoader.__init__).parameters
]

# The Trainer saves no loader's state, so sample seeding must follow from what it does restore.
_TRAINER_SEED = "_trainer_seed"

_OWN_STATE_ONLY = (
    "accelerate shards a loader and counts its epochs, so call both state_dict() and load_state_dict() on "
    "the loader that prepare returns."
)


def prepare(accelerator: Any, loader: torch.utils.data.DataLoader[Any]) -> Any:
    """What `accelerator.prepare(loader)` returns, with a `slabloader.DataLoader` and all its options inside.

    Torch's own loader gets the default options. Call `stats()`, `bad_samples` and `close()` on the result.
    Resume in one of two ways, and do not mix them:

    - `skip_first_batches` gives the order and the augmentations that it gives with torch's loader. To keep
      the options there, the first call wraps the constructor of accelerate's `DataLoaderAdapter`.
    - `state_dict()` and `load_state_dict()` of the result, on each rank, are exact. With
      `use_stateful_dataloader`, a state from the last batch begins the next epoch. They are refused under
      `dispatch_batches` without `split_batches`, which is accelerate's default for a stream.
    """
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(
            f"prepare takes the accelerator and one DataLoader, but got {type(loader).__name__}. Models and "
            "optimizers go to accelerator.prepare."
        )
    if isinstance(loader, DataLoaderAdapter):
        return _keep(loader, _template({}))
    if not isinstance(loader, DataLoader):
        return _keep(accelerator.prepare(loader), _template({}))
    if runtime_of(loader).saved is not None:
        raise ValueError(f"This loader was given a state, which prepare would lose. {_OWN_STATE_ONLY}")
    template = copy.copy(loader)
    vars(template)["_is_accelerate_prepared"] = False  # in place of the attribute that warns
    return _keep(accelerator.prepare(template), template)


class TrainerMixin:
    """Gives a Trainer a `slabloader.DataLoader`. It goes before the Trainer in the list of bases.

    `loader_options` holds the arguments that torch's loader lacks. It is a class attribute, to which the
    constructor's argument of that name adds. The others come from the `dataloader_*` fields of
    TrainingArguments. The options apply to evaluation and prediction too, so under `"replace"` a prediction
    can belong to another sample.

    Under sample seeding the seed is `data_seed`, or else `seed`, and the epoch is the Trainer's. So a resume
    gets the augmentations of an unbroken run.
    """

    loader_options: Mapping[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for earlier in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            if earlier.__module__ == "transformers.trainer":
                raise TypeError(
                    f"TrainerMixin has no effect after the Trainer. Write class {cls.__name__}(TrainerMixin, "
                    f"{cls.__bases__[0].__name__})."
                )

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.loader_options = {**self.loader_options, **(loader_options or {})}
        _template(self.loader_options)  # refuses bad options before the model is set up
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        prepared = self._with_drop_in(super().get_train_dataloader(*args, **kwargs))  # type: ignore[misc]
        if isinstance(prepared, _Kept) and choose_seeding(base := prepared.base_dataloader, base) == "sample":
            given = self.args  # type: ignore[attr-defined]
            vars(base)[_TRAINER_SEED] = given.seed if given.data_seed is None else given.data_seed
        return prepared

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_drop_in(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_drop_in(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]

    def _with_drop_in(self, prepared: Any) -> Any:
        return _keep(prepared, _template(self.loader_options))


def _template(options: Mapping[str, Any]) -> DataLoader[Any]:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"loader_options takes {', '.join(_OPTIONS)}, but got {unknown[0]!r}. Torch's own arguments are "
            "the dataloader_* fields of TrainingArguments."
        )
    # _adopt replaces torch's arguments. These allow every option until then.
    return DataLoader(torch.utils.data.Dataset(), num_workers=1, persistent_workers=True, **options)


def _keep(prepared: Any, template: DataLoader[Any]) -> Any:
    """Gives accelerate's wrapper a loader with the options of `template`, and the stock one's arguments."""
    if isinstance(prepared, _Kept):
        return prepared
    if type(prepared) not in _KINDS:
        if not isinstance(prepared, DataLoader):
            messages.warn(
                f"accelerate made a {type(prepared).__name__}, which cannot hold a slabloader.DataLoader. "
                "Torch's loader is used instead, with no saved state and no options such as on_error."
            )
        return prepared
    if prepared.use_stateful_dataloader and _batches_held(prepared) > 1:
        raise ValueError(_DISPATCHED)
    _follow_rebuilds()
    _adopt(prepared, template)
    return prepared


def _adopt(prepared: Any, template: DataLoader[Any]) -> None:
    base = copy.copy(template)
    vars(base).update(vars(prepared.base_dataloader))
    choose_seeding(base, base)
    prepared.base_dataloader = base
    vars(object)["__class__"].__set__(prepared, _KINDS[type(prepared)])  # __class__ is a property there


_DISPATCHED = (
    "With dispatch_batches, rank 0 reads ahead for every rank, and the loader's state cannot leave those "
    "batches out. Resume with skip_first_batches, or set dispatch_batches=False or split_batches=True."
)


def _batches_held(prepared: Any) -> int:
    one_for_each = isinstance(prepared, DataLoaderDispatcher) and not prepared.split_batches
    return int(prepared.state.num_processes) if one_for_each else 1


def _samples_skipped(batches: Any) -> int:
    """Of this rank's, by skip_first_batches."""
    if not isinstance(batches, SkipBatchSampler):
        return 0
    inner = batches.batch_sampler
    parts = inner.num_processes if getattr(inner, "split_batches", False) else 1
    return int(batches.skip_batches * (getattr(inner, "batch_size", None) or 1) // parts)


class _Kept:
    """What changes in accelerate's wrapper, which always holds the next batch, to know the last one."""

    _is_accelerate_prepared = True  # or preparing it again would shard it twice
    base_dataloader: DataLoader[Any]
    iteration: int
    end_of_dataloader: bool
    use_stateful_dataloader: bool
    _running_epoch: int | None = None
    _spent_epoch: int | None = None  # a loaded state was saved inside the loop, at this epoch's last batch

    def __iter__(self) -> Iterator[Any]:
        if self._spent_epoch == self.iteration:
            return self._rest_of_spent_epoch()
        self._spent_epoch = None
        runtime_of(self.base_dataloader).expect_read_ahead()
        if (seed := vars(base := self.base_dataloader).get(_TRAINER_SEED)) is not None:
            runtime_of(base).set_origin(seed, self.iteration, _samples_skipped(base.batch_sampler))
        self._running_epoch = self.iteration
        return super().__iter__()  # type: ignore[misc, no-any-return]

    def _rest_of_spent_epoch(self) -> Iterator[Any]:
        """Nothing. accelerate would not count an empty epoch, and its dispatcher would raise."""
        self.iteration, self._spent_epoch = self.iteration + 1, None
        yield from ()

    def _update_state_dict(self) -> None:
        """accelerate would save a state before every batch. We work one out when it is asked for."""

    def state_dict(self) -> dict[str, Any]:
        if _batches_held(self) > 1:
            raise RuntimeError(_DISPATCHED)
        runtime = runtime_of(self.base_dataloader)
        is_over = self.end_of_dataloader or (runtime.epoch is not None and runtime.epoch.is_over)
        iteration, is_spent = self.iteration, self._spent_epoch == self.iteration
        if is_over and self._running_epoch == iteration:  # still inside the loop
            if self.use_stateful_dataloader:
                iteration += 1  # as accelerate does with the loader that this option gives
            else:
                is_spent = True
        loader = runtime.state_dict(self.base_dataloader, Checkpoint(is_over, batches_held=1))
        return {"iteration": iteration, "at_last_batch": is_spent, "loader": loader}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(state_dict, Mapping) and set(state_dict) == {"iteration", "at_last_batch", "loader"}:
            self.base_dataloader.load_state_dict(state_dict["loader"])
            self.iteration, self._running_epoch = state_dict["iteration"], None
            self._spent_epoch = self.iteration if state_dict["at_last_batch"] else None
        elif isinstance(state_dict, Mapping) and "checksum" in state_dict:
            raise ValueError(f"This is the state of a loader that was not prepared. {_OWN_STATE_ONLY}")
        else:  # {} or a mistake
            self.base_dataloader.load_state_dict(state_dict)
            self._spent_epoch = None

    def __enter__(self) -> "_Kept":
        return self

    def __exit__(self, *exception: object) -> None:
        self.base_dataloader.close()

    @property
    def worker_init_fn(self) -> "_Courier":
        return _Courier(self.base_dataloader)

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self.base_dataloader.worker_init_fn = function


class _Shard(_Kept, DataLoaderShard):  # type: ignore[misc]
    pass


class _Dispatcher(_Kept, DataLoaderDispatcher):  # type: ignore[misc]
    pass


_KINDS = {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}


class _Courier:
    """A worker_init_fn that takes our options through skip_first_batches, which copies torch's alone."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.template = copy.copy(loader)

    def __call__(self, worker_id: int) -> None:
        if self.template.worker_init_fn is not None:
            self.template.worker_init_fn(worker_id)


@functools.cache
def _follow_rebuilds() -> None:
    """skip_first_batches has no hook, so the wrappers' constructor learns to spot a _Courier.

    It behaves as before for any other loader.
    """
    construct = DataLoaderAdapter.__init__

    @functools.wraps(construct)
    def construct_and_keep(self: Any, *args: Any, **kwargs: Any) -> None:
        courier = kwargs.get("worker_init_fn")
        if not isinstance(courier, _Courier) or type(self) not in _KINDS:
            construct(self, *args, **kwargs)
            return
        construct(self, *args, **{**kwargs, "worker_init_fn": courier.template.worker_init_fn})
        _adopt(self, courier.template)
        warn_of_repeats(self.base_dataloader, courier.template.on_error)

    DataLoaderAdapter.__init__ = construct_and_keep
