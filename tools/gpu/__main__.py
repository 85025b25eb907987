"""Runs one group of checks, in a process of its own: a broken capture can leave CUDA unusable."""

import contextlib
import functools
import gc
import sys
import traceback
from unittest import mock

from slabloader.slabs import cuda

from . import checks, speed


def run(group: str) -> int:
    """The exit code: 1 if any failed, NOT_RUN if any other could not run, and else 0."""
    if group == "speed":
        speed.main()
        return 0
    verdicts, refusal = (
        [],
        mock.patch.object(cuda.driver, "why_no_fence", lambda: "this check has it refused"),
    )
    for check, way, workers in checks.runs_of(group):
        why = ""
        try:
            with refusal if group == "fallback" else contextlib.nullcontext():
                check(functools.partial(way, num_workers=workers))
            verdicts.append("ok")
        except checks.NotRun as reason:
            verdicts.append("not run")
            why = f" ({reason})"
        except Exception:
            traceback.print_exc()
            verdicts.append("FAILED")
        gc.collect()
        print(f"{verdicts[-1]:8}{check.__name__.replace('_', ' ')}: {way.__name__}, {workers} workers{why}")
    return 1 if "FAILED" in verdicts else checks.NOT_RUN if "not run" in verdicts else 0


if __name__ == "__main__":
    sys.exit(run(sys.argv[1]))
