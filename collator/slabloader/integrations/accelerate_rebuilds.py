"""What happens when accelerate rebuilds a loader as torch's. It imports no framework."""

import sys
from typing import Any

_NAME, _ACCELERATE = "worker_init_fn", "accelerate.data_loader"


class WorkerInitFn:
    """Stands for the drop-in's `worker_init_fn`, which accelerate copies into each loader that it builds."""

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if (frame := sys._getframe(1)).f_globals.get("__name__") == _ACCELERATE:
            from slabloader.integrations import huggingface  # It imports accelerate.

            # Before Python 3.12, a comprehension has a frame of its own.
            callers = {each.f_code.co_name for each in (frame, frame.f_back) if each is not None}
            return huggingface.courier_for(loader, is_skipped="skip_first_batches" in callers)
        try:
            return vars(loader)[_NAME]
        except KeyError:
            raise AttributeError(f"{type(loader).__name__!r} object has no attribute {_NAME!r}") from None

    def __set__(self, loader: Any, function: Any) -> None:
        vars(loader)[_NAME] = function
