"""Keeps the drop-in where accelerate, or the Trainer of transformers, would rebuild it as torch's.

accelerate wraps a stock loader that it builds from ours, with the sharding in its sampler or dataset.
We let it, and then put a drop-in with the same arguments in that loader's place. Every private name of
accelerate is in this file.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.utils.data
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, DataLoaderShard, SkipBatchSampler

from slabloader.integrations.accelerate_skips import refuse_repeats
from slabloader.loader import hooks
from slabloader.loader.dataloader import DataLoader
from slabloader.loader.hooks import Checkpoint, choose_seeding

# The arguments that torch's loader lacks, and their defaults.
_OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(DataLoader.__init__).parameters.items()
    if name not in inspect.signature(torch.utils.data.DataLoader.__init__).parameters
}

# The Trainer saves no loader's state, so sample seeding must follow from what it does restore.
_TRAINER_SEED = "_trainer_seed"

_OWN_STATE_ONLY = (
    "accelerate shards a loader and counts its epochs, so call both state_dict() and load_state_dict() on "
    "the loader that prepare returns."
)


def prepare(accelerator: Any, loader: torch.utils.data.DataLoader[Any]) -> Any:
    """What `accelerator.prepare(loader)` returns, with a `slabloader.DataLoader` and all its options inside.

    For a `slabloader.DataLoader`, `accelerator.prepare` does the same by itself. Torch's own loader gets the
    default options. Call `stats()`, `bad_samples` and `close()` on the result. To keep the options, the first
    call wraps the constructor of accelerate's `DataLoaderAdapter`.

    Resume in one of two ways, and do not mix them:

    - `skip_first_batches` gives the order and the augmentations that it gives with torch's loader. On one
      process it is a `ValueError` under `on_error="skip"`, unless the dataset is a stream.
    - `state_dict()` and `load_state_dict()` of the result, on each rank, are exact. With
      `use_stateful_dataloader`, a state from the last batch begins the next epoch. They are refused under
      `dispatch_batches` without `split_batches`, which is accelerate's default for a stream.
    """
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(
            f"prepare takes the accelerator and one DataLoader, but got {type(loader).__name__}. Models and "
            "optimizers go to accelerator.prepare."
        )
    return _keep(loader if isinstance(loader, DataLoaderAdapter) else accelerator.prepare(loader), {})


def courier_for(loader: DataLoader[Any], is_skipped: bool) -> Any:
    """Returns what accelerate gets as the worker_init_fn of a drop-in that was not prepared."""
    if hooks.unapplied(loader) is not None:
        raise ValueError(f"This loader was given a state, which accelerate would lose. {_OWN_STATE_ONLY}")
    if not is_skipped:
        _follow_rebuilds()
        return _Courier(loader)
    if names := _given({name: getattr(loader, name, default) for name, default in _OPTIONS.items()}):
        raise ValueError(
            f"skip_first_batches would rebuild this loader as torch's, without {names}. Give it the loader "
            "that accelerator.prepare returns."
        )
    return loader.worker_init_fn


def _given(options: Mapping[str, Any]) -> str:
    return ", ".join(name for name, value in options.items() if value != _OPTIONS[name])


class TrainerMixin:
    """Gives a Trainer a `slabloader.DataLoader`. It goes before the Trainer in the list of bases.

    `loader_options` holds the arguments that torch's loader lacks. It is a class attribute, to which the
    constructor's argument of that name adds. The others come from the `dataloader_*` fields of
    TrainingArguments. The options apply to evaluation and prediction too, except `on_error`: a bad sample
    raises there, since each row of the result must belong to its own sample.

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
        _template(self.loader_options)  # This refuses bad options before the model is set up.
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        prepared = _keep(super().get_train_dataloader(*args, **kwargs), self.loader_options)  # type: ignore[misc]
        if isinstance(prepared, _Kept) and choose_seeding(base := prepared.base_dataloader, base) == "sample":
            given = self.args  # type: ignore[attr-defined]
            vars(base)[_TRAINER_SEED] = given.seed if given.data_seed is None else given.data_seed
        return prepared

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_evaluation(super().get_eval_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_evaluation(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]

    def _for_evaluation(self, prepared: Any) -> Any:
        return _keep(prepared, {**self.loader_options, "on_error": "raise"})


def _template(options: Mapping[str, Any]) -> DataLoader[Any]:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"loader_options takes {', '.join(_OPTIONS)}, but got {unknown[0]!r}. Torch's own arguments are "
            "the dataloader_* fields of TrainingArguments."
        )
    # _adopt replaces torch's arguments. These allow every option until then.
    return DataLoader(torch.utils.data.Dataset(), num_workers=1, persistent_workers=True, **options)


def _keep(prepared: Any, options: Mapping[str, Any]) -> Any:
    """Gives accelerate's wrapper, if it has none, a drop-in with these options and torch's arguments."""
    if type(prepared) in _KINDS:
        _follow_rebuilds()
        _adopt(prepared, _template(options))
    elif not isinstance(prepared, DataLoader) and (names := _given(options)):
        raise TypeError(
            f"The loader is a {type(prepared).__name__}, which cannot take {names}. Leave that out of "
            "loader_options, or build a slabloader.DataLoader with it and give that to accelerator.prepare."
        )
    if isinstance(prepared, _Kept) and prepared.use_stateful_dataloader and _batches_held(prepared) > 1:
        raise ValueError(_DISPATCHED)
    return prepared


def _adopt(prepared: Any, template: DataLoader[Any]) -> None:
    base = copy.copy(template)
    vars(base).update(vars(prepared.base_dataloader))
    choose_seeding(base, base)
    prepared.base_dataloader = base
    vars(object)["__class__"].__set__(prepared, _KINDS[type(prepared)])  # __class__ is a property there.


_DISPATCHED = (
    "With dispatch_batches, rank 0 reads ahead for every rank, and the loader's state cannot leave those "
    "batches out. Resume with skip_first_batches, or set dispatch_batches=False or split_batches=True."
)


def _batches_held(prepared: Any) -> int:
    one_for_each = isinstance(prepared, DataLoaderDispatcher) and not prepared.split_batches
    return int(prepared.state.num_processes) if one_for_each else 1


class _CountedSkip(SkipBatchSampler):  # type: ignore[misc]
    """Tells the epoch how many samples it has left out, since their positions seed the later ones.

    Batches may differ in size, and only the epoch's own pass over the sampler can count them.
    """

    count: Callable[[int], None]
    is_batched: bool

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.batch_sampler)
        skipped = itertools.islice(batches, self.skip_batches)
        self.count(sum(len(list(each)) if self.is_batched else 1 for each in skipped))
        yield from batches


def _count_skips(base: DataLoader[Any]) -> None:
    name = "sampler" if base.batch_sampler is None else "batch_sampler"
    inner, batches = getattr(base, name), 0
    while isinstance(inner, SkipBatchSampler):
        inner, batches = inner.batch_sampler, batches + inner.skip_batches
    if batches:
        counted = vars(base)[name] = _CountedSkip(inner, batches)
        counted.count, counted.is_batched = hooks.skip_counter(base), name == "batch_sampler"


class _Kept:
    """What changes in accelerate's wrapper, which always holds the next batch, to know the last one."""

    _is_accelerate_prepared = True  # Otherwise preparing it again would shard it twice.
    base_dataloader: DataLoader[Any]
    iteration: int
    end_of_dataloader: bool
    use_stateful_dataloader: bool
    _running_epoch: int | None = None
    _spent_epoch: int | None = None  # A loaded state was saved inside the loop, at this epoch's last batch.

    def __iter__(self) -> Iterator[Any]:
        if self._spent_epoch == self.iteration:
            return self._rest_of_spent_epoch()
        self._spent_epoch = None
        hooks.expect_read_ahead(self.base_dataloader, allows_looks=True)
        if (seed := vars(base := self.base_dataloader).get(_TRAINER_SEED)) is not None:
            hooks.set_origin(base, seed, self.iteration)
        self._running_epoch = self.iteration
        return super().__iter__()  # type: ignore[misc, no-any-return]

    def set_epoch(self, epoch: int) -> None:
        """Behind a skip and a shard, accelerate's misses a batch sampler, which would repeat samples."""
        super().set_epoch(epoch)  # type: ignore[misc]
        if isinstance(inner := self.base_dataloader.batch_sampler, SkipBatchSampler):
            while inner is not None and not hasattr(inner, "set_epoch"):
                inner = getattr(inner, "batch_sampler", None)
            if inner is not None:
                inner.set_epoch(epoch)

    def _rest_of_spent_epoch(self) -> Iterator[Any]:
        """Yields nothing. accelerate would not count an empty epoch, and its dispatcher would raise."""
        self.iteration, self._spent_epoch = self.iteration + 1, None
        yield from ()

    def _update_state_dict(self) -> None:
        """accelerate would save a state before every batch. We work one out when it is asked for."""

    def state_dict(self) -> dict[str, Any]:
        if _batches_held(self) > 1:
            raise RuntimeError(_DISPATCHED)
        position = hooks.position(self.base_dataloader)
        is_over = self.end_of_dataloader or (position is not None and position.is_over)
        iteration, is_spent = self.iteration, self._spent_epoch == self.iteration
        if is_over and self._running_epoch == iteration:  # The caller is still inside the loop.
            if self.use_stateful_dataloader:
                iteration += 1  # So does accelerate, with the loader that this option gives.
            else:
                is_spent = True
        loader = hooks.save(self.base_dataloader, Checkpoint(is_over, batches_held=1))
        return {"iteration": iteration, "at_last_batch": is_spent, "loader": loader}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(state_dict, Mapping) and set(state_dict) == {"iteration", "at_last_batch", "loader"}:
            self.base_dataloader.load_state_dict(state_dict["loader"])
            self.iteration, self._running_epoch = state_dict["iteration"], None
            self._spent_epoch = self.iteration if state_dict["at_last_batch"] else None
        elif isinstance(state_dict, Mapping) and "checksum" in state_dict:
            raise ValueError(f"This is the state of a loader that was not prepared. {_OWN_STATE_ONLY}")
        else:  # It is {} or a mistake.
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
    """A worker_init_fn that takes our options through accelerate's rebuilds, which copy torch's alone."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.template = copy.copy(loader)

    def __call__(self, worker_id: int) -> None:
        if self.template.worker_init_fn is not None:
            self.template.worker_init_fn(worker_id)


@functools.cache
def _follow_rebuilds() -> None:
    """Rebuilding has no hook, so the wrappers' constructor learns to spot a _Courier.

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
        refuse_repeats(self.base_dataloader, courier.template.on_error)
        if _TRAINER_SEED in vars(self.base_dataloader):
            _count_skips(self.base_dataloader)

    DataLoaderAdapter.__init__ = construct_and_keep
