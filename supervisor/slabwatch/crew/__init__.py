"""The supervised workers of one loader. Linux only. docs/supervision.md has the whole picture."""

from slabwatch.crew.events import Exited, Stalled
from slabwatch.crew.trainer import Crew
from slabwatch.crew.worker import Seat
from slabwatch.linux import private_memory

__all__ = ["Crew", "Exited", "Seat", "Stalled", "private_memory"]
