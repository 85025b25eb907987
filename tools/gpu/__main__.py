"""Runs one group of checks, in a process of its own: a broken capture can leave CUDA unusable."""

import functools
import gc
import sys
import traceback

from . import checks, speed


def run(group: str) -> bool:
    """Whether all passed."""
    if group == "speed":
        speed.main()
        return True
    verdicts = []
    for check, way, workers in checks.runs_of(group):
        try:
            check(functools.partial(way, num_workers=workers))
            verdicts.append("ok")
        except Exception:
            traceback.print_exc()
            verdicts.append("FAILED")
        gc.collect()
        print(f"{verdicts[-1]:7}{check.__name__.replace('_', ' ')}: {way.__name__}, {workers} workers")
    return "FAILED" not in verdicts


if __name__ == "__main__":
    sys.exit(0 if run(sys.argv[1]) else 1)
