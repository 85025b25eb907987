"""Checks pinning and device= on a real GPU, and times them: python tools/gpu_check.py [WHEEL...]

It builds this tree in a temporary folder, and needs no network and no installation. The exit code is 0 if
all passed, 1 if any failed, and 2 if this machine cannot run them all. docs/gpu.md says more.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from gpu.build import CannotRun, compile_modules, prepare

GROUPS = ("run", "fallback", "fence", "device", "capture", "fork", "speed")
NOT_RUN = 77  # as in gpu/checks.py, which cannot be imported before the build
LIMIT_S, GROUP_LIMIT_S = 465, 120

_DESCRIBE_GPU = """
import sys, torch
if not torch.cuda.is_available() or torch.version.hip:
    sys.exit(f"This check needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
"""
_LOAD_A_BATCH = """
import numpy, slabloader
(batch,) = slabloader.DataLoader(rows := numpy.arange(1 << 16).reshape(2, -1), 2, num_workers=1)
assert (batch.numpy() == rows).all()
"""


def exit_code(arguments: list[str], environment: dict[str, str], folder: Path, deadline: float) -> int:
    seconds = min(GROUP_LIMIT_S, deadline - time.monotonic())
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment, cwd=folder, start_new_session=True) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"FAILED to end within {max(seconds, 0):.0f} s", flush=True)
            return 1
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def check(folder: Path, wheels: list[Path], only_builds: bool) -> int:
    began, environment = time.monotonic(), prepare(folder, wheels)

    def run(*arguments: str) -> int:
        return exit_code(list(arguments), environment, folder, began + LIMIT_S)

    if not only_builds and run("-c", _DESCRIBE_GPU):
        return 2
    compile_modules(folder, environment)
    if run("-c", _LOAD_A_BATCH):
        raise CannotRun("The build cannot load a batch.")
    print(f"Built in {time.monotonic() - began:.0f} s, for {len(os.sched_getaffinity(0))} cores.", flush=True)
    if only_builds:
        return 0
    codes = {}
    for group in GROUPS:
        print(f"\n## {group}", flush=True)
        codes[group] = run(*(("-m", "slabloader", "run") if group == "run" else ()), "-m", "gpu", group)
    failed = ", ".join(group for group, code in codes.items() if code not in (0, NOT_RUN))
    partial = ", ".join(group for group, code in codes.items() if code == NOT_RUN)
    verdict = f"None failed, but some checks of {partial} could not run" if partial else "All passed"
    print(f"\n{f'FAILED: {failed}' if failed else verdict}, after {time.monotonic() - began:.0f} s.")
    return 1 if failed else 2 if partial else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="*", type=Path, help="of packages that this machine lacks")
    parser.add_argument("--build-only", action="store_true", help="try the build, which needs no GPU")
    arguments = parser.parse_args()
    if others := [str(each) for each in arguments.wheels if not zipfile.is_zipfile(each)]:
        parser.error(f"{others[0]} is not a wheel")
    with tempfile.TemporaryDirectory(prefix="slabloader-gpu-check-") as folder:
        try:
            return check(Path(folder), arguments.wheels, arguments.build_only)
        except (CannotRun, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main())
