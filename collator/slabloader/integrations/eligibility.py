"""Under `install()`, gives the reason why a loader cannot be run exactly, and so keeps torch's iterator."""

import functools
import inspect
import numbers
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from slabloader import torch_internals
from slabloader.integrations.private_uses import private_use
from slabloader.introspect.code import names_in
from slabloader.loader.hooks import Config, Options, read_config
from slabloader.slabs.backend import new_pool
from slabloader.system.native import NATIVE


def reason_to_stay(loader: Any, options: Options) -> str | None:
    if not NATIVE and options == Options():
        return "slabs need Linux"
    if part := torch_internals.replaced_loader_code():
        return f"the program has replaced torch's {part}"
    if torch_internals.has_torch_modes():
        return "a default device or another torch mode is active, which changes how tensors are made"
    kind: type = type(loader)
    try:
        if argument := torch_internals.unknown_argument(loader):
            return f"it sets {argument}, which slabloader does not know of torch's loader"
        config = read_config(loader, options)
        reason = _about_the_class(kind) or _about_the_workers(loader) or _about_batching(loader, config)
        return reason or private_use(bool(config.workers))
    except Exception as error:  # Torch gets to accept it, or to refuse it in its own words.
        return f"its attributes are not those of torch's loader ({type(error).__name__}: {error})"


def reason_for_no_slabs() -> str | None:
    try:
        new_pool(shared=True)
    except (OSError, MemoryError) as error:
        return f"there is no shared memory for slabs ({error})"
    return None


def own_iterator(kind: type) -> str | None:
    """Gives a reason if the class's __iter__ cannot be expected to reach torch's."""
    for each in _subclasses_in(kind):
        if (method := vars(each).get("__iter__")) is not None and "__iter__" not in _names_in(method):
            return f"{each.__name__} has its own iterator"
    return None


def _subclasses_in(kind: type) -> list[type]:
    """The drop-in is left out, since its __iter__ is ours."""
    return [
        each for each in kind.__mro__ if each not in DataLoader.__mro__ and each.__module__ != "slabloader"
    ]


def _names_in(method: Any) -> set[str]:
    """The attributes and globals that it mentions, also under a decorator or in an inner function."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return set(names_in(code)) if inspect.iscode(code) else set()


@functools.lru_cache(maxsize=64)
def _about_the_class(kind: type) -> str | None:
    for each in _subclasses_in(kind):
        for name, method in vars(each).items():
            if callable(method) and (parts := _names_in(method) & torch_internals.ITERATOR_PARTS):
                return f"{each.__name__}.{name} uses {min(parts)}, a private part of torch's iterator"
    return None


def _about_the_workers(loader: Any) -> str | None:
    if not isinstance(loader.num_workers, numbers.Integral) or loader.num_workers < 0:
        return f"num_workers is {loader.num_workers!r}"
    context = loader.multiprocessing_context
    if loader.num_workers and context is not None and type(context).__module__ != "multiprocessing.context":
        return (
            f"its workers come from {type(context).__name__} (start method {context.get_start_method()!r}), "
            "so they may be threads or other than multiprocessing's processes"
        )
    return None


def _about_batching(loader: Any, config: Config) -> str | None:
    if torch_internals.reads_as(loader) != (config.is_stream, config.batched):
        return "it overrides how torch reads and batches its dataset"
    if not callable(loader.collate_fn):
        return f"collate_fn is {loader.collate_fn!r}"
    if config.is_stream:  # Torch takes the number and the sizes of a stream's batches from the sampler.
        sampler = torch_internals.index_sampler(loader)
        if config.batched and type(sampler) is BatchSampler and sampler.batch_size == loader.batch_size:
            sampler = sampler.sampler
        if not torch_internals.is_stream_sampler(sampler):
            return "it has replaced the sampler by which torch batches a stream"
    return None
