"""Chooses the executor of a loader that has workers."""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.loader.execution.process.executor import ProcessExecutor as WorkersExecutor
    from slabloader.loader.execution.process.queue_executor import QueueExecutor as SeededExecutor
else:
    from slabloader.loader.execution.torch_workers import TorchExecutor as SeededExecutor
    from slabloader.loader.execution.torch_workers import TorchExecutor as WorkersExecutor

__all__ = ["SeededExecutor", "WorkersExecutor"]
