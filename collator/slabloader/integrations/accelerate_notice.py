"""Notices accelerate rebuilding the drop-in as torch's loader, which it does without a word."""

import sys
from typing import Any

from slabloader import messages


class AccelerateNotice:
    """Stands for `_is_accelerate_prepared`, which accelerate reads just before it rebuilds a loader."""

    def __get__(self, loader: Any, owner: type | None = None) -> bool:
        if loader is not None and sys._getframe(1).f_globals.get("__name__") == "accelerate.accelerator":
            vars(loader)["_is_accelerate_prepared"] = False  # hides this descriptor, so it warns once
            messages.warn(
                "accelerator.prepare has rebuilt a slabloader.DataLoader as torch's own, without its slabs, "
                "its supervised workers and options such as on_error and batch_transform. To keep them, call "
                "slabloader.huggingface.prepare(accelerator, loader) instead."
            )
        return False
