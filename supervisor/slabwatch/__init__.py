"""Supervision of processes: a loader's workers, and whole jobs under `slabwatch run`."""

from slabwatch.beats import heartbeat, no_heartbeat, progress, restart_count

__all__ = ["heartbeat", "no_heartbeat", "progress", "restart_count"]
