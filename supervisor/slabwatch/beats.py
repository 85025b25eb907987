"""What a job calls to show that it is alive."""

import os


def heartbeat() -> None:
    """Tells `slabwatch run` that this process made progress."""


def batch_delivered(samples: int, wait_s: float) -> None:
    """A heartbeat that also feeds `slabwatch status`."""


def worker_restarted(reason: str) -> None:
    """Counts a replaced worker for `slabwatch status`."""


class no_heartbeat:
    """Suspends the whole job's deadline."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def restart_count() -> int:
    """How often `slabwatch run` has restarted this job."""
    text = os.environ.get("SLABWATCH_RESTART_COUNT", "")
    return int(text) if text.isdecimal() else 0
