"""Builds an sdist, and wheels that need no compiler, in wheelhouse/: python -m tools.build_wheels [PYTHON...]

Each wheel is built from the sdist. auditwheel checks what it links against, and gives it the oldest manylinux
tag that it satisfies. The wheel for this Python is then installed outside the checkout, and run.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tools.check_wheel import ROOT, check

WHEELHOUSE = ROOT / "wheelhouse"


def run(*arguments: object) -> None:
    """Runs a module of this Python, whose scripts folder holds the patchelf that auditwheel calls."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, env={**os.environ, "PATH": path})


def build_wheel(sdist: Path, python: str) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        raw, repaired = Path(folder, "raw"), Path(folder, "repaired")
        run("pip", "--python", python, "wheel", "--quiet", "--no-deps", "--no-cache-dir", "-w", raw, sdist)
        run("auditwheel", "repair", "--strip", "--wheel-dir", repaired, *raw.iterdir())
        (wheel,) = repaired.iterdir()
        run("auditwheel", "show", wheel)
        return Path(shutil.copy(wheel, WHEELHOUSE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pythons", nargs="*", metavar="PYTHON", help="other interpreters to build for")
    pythons = parser.parse_args().pythons
    if absent := [python for python in pythons if not shutil.which(python)]:
        parser.error(f"no such interpreter: {', '.join(absent)}")
    WHEELHOUSE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run("build", "--quiet", "--sdist", "--outdir", folder, ROOT)
        sdist = Path(shutil.copy(*Path(folder).iterdir(), WHEELHOUSE))
    wheels = [build_wheel(sdist, shutil.which(python) or python) for python in [sys.executable, *pythons]]
    check(wheels[0])
    print(sdist, *wheels, sep="\n")


if __name__ == "__main__":
    main()
