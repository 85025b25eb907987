"""Supervision of processes: a loader's workers, and whole jobs under `slabwatch run`."""

from slabwatch.beats import heartbeat, no_heartbeat, progress, restart_count
from slabwatch.preemption import exit_for_restart, should_stop

__all__ = ["exit_for_restart", "heartbeat", "no_heartbeat", "progress", "restart_count", "should_stop"]
