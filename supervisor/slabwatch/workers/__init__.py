"""The supervised workers of one loader. Linux only. docs/supervision.md has the whole picture."""

from slabwatch.linux import private_memory, tells_shared_pages
from slabwatch.workers.events import Exited, Stalled
from slabwatch.workers.group import WorkerGroup
from slabwatch.workers.worker import WorkerContext

__all__ = ["Exited", "Stalled", "WorkerContext", "WorkerGroup", "private_memory", "tells_shared_pages"]
