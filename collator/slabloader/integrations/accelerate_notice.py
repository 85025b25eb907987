"""Notices what accelerate does without a word: rebuilding the drop-in, and miscounting dropped batches."""

import sys
from typing import Any

from slabloader import messages


class AccelerateNotice:
    """Stands for `_is_accelerate_prepared`, which accelerate reads just before it rebuilds a loader."""

    def __get__(self, loader: Any, owner: type | None = None) -> bool:
        if loader is not None and sys._getframe(1).f_globals.get("__name__") == "accelerate.accelerator":
            vars(loader)["_is_accelerate_prepared"] = False  # hides this descriptor, so it warns once
            messages.warn(
                "accelerator.prepare has rebuilt a slabloader.DataLoader as torch's own, without its state "
                "and options such as on_error and batch_transform. That one has slabs and supervised workers "
                "only under slabloader run or install(). To keep all of these, call "
                "slabloader.huggingface.prepare(accelerator, loader) instead."
            )
        return False


def warn_of_repeats(loader: Any, on_error: str) -> None:
    """For a loader that skip_first_batches may have built. It skips in the sampler, ahead of any loading."""
    samplers = (type(loader.batch_sampler), type(loader.sampler))
    names = {(kind.__module__, kind.__name__) for kind in samplers}
    if on_error == "skip" and ("accelerate.data_loader", "SkipBatchSampler") in names:
        messages.warn(
            'skip_first_batches also counts the batches that on_error="skip" has dropped whole, so one batch '
            'is repeated for each of those. Use on_error="replace", or resume with the state of a loader '
            "from slabloader.huggingface.prepare."
        )
