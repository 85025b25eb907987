"""The supervised workers of one loader. Linux only. docs/supervision.md has the whole picture."""

from slabwatch.linux import private_memory
from slabwatch.workers.events import Exited, Stalled
from slabwatch.workers.group import Crew
from slabwatch.workers.worker import Seat

__all__ = ["Crew", "Exited", "Seat", "Stalled", "private_memory"]
