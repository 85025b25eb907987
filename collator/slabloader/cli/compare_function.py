"""`compare FILE.py:FUNCTION`: the loader that a function returns, beside the plug-in and the drop-in."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.data

from slabloader import Collator, DataLoader, uninstall
from slabloader.cli.comparison import WORTHWHILE, YOURS, Comparison, Loader, generators_of
from slabloader.cli.epochs import seed_everything
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.output import show
from slabloader.cli.user_code import loader_function

_PLUG_IN, _DROP_IN = "loader with a Collator", "slabloader.DataLoader"
_CARRIED_OVER = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def compare_function(target: str, limits: tuple[int, float | None], rounds: int) -> None:
    make = loader_function(target)
    makers = {name: functools.partial(_contender, name, make) for name in (YOURS, _PLUG_IN, _DROP_IN)}
    for block in Comparison(makers, _which_loader).run(*limits, rounds):
        show(block)


def _contender(name: str, make: Callable[[], Loader]) -> Loader:
    """Each is built on a new loader of the user's, since samplers and generators hold state."""
    seed_everything()
    loader = make()
    uninstall()  # or a file that calls install() would have slabs compared with slabs
    if isinstance(loader, DataLoader) and (loader.on_error != "raise" or loader.batch_transform):
        raise BadInput(
            "your loader uses on_error or batch_transform, which torch's loader lacks, so there is "
            "nothing equal to compare it with. Leave them out, or read loader.stats() in your own run."
        )
    for generator in generators_of(loader):
        generator.manual_seed(generator.initial_seed())  # a global one has moved on since the last call
    if name == YOURS:
        return loader
    collate = loader.collate_fn
    if name == _PLUG_IN and not isinstance(collate, Collator):
        collate = Collator(collate)
    kind = torch.utils.data.DataLoader if name == _PLUG_IN else DataLoader
    try:
        return kind(loader.dataset, collate_fn=collate, **_arguments_of(loader))
    except Exception as error:
        raise CheckFailed(f"the {name} raised the error above, which your loader did not.") from error


def _arguments_of(loader: Loader) -> dict[str, Any]:
    arguments = {name: getattr(loader, name) for name in _CARRIED_OVER}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**arguments, "batch_sampler": loader.batch_sampler}
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        arguments["sampler"] = loader.sampler
    return {**arguments, "batch_size": loader.batch_size, "drop_last": loader.drop_last}


def _which_loader(speed_ups: dict[str, float]) -> str:
    drop_in, plug_in = speed_ups[_DROP_IN], speed_ups[_PLUG_IN]
    if max(drop_in, plug_in) < WORTHWHILE:
        return "Changing the loader alone gains no speed here."
    if plug_in > drop_in * WORTHWHILE:
        return f"Give your loader collate_fn=slabloader.Collator(...): {plug_in:.1f}x as fast."
    return f"Use slabloader.DataLoader, with the same arguments: {drop_in:.1f}x as fast."
