"""Builds the packages into a folder, with no network and no installer, and leaves the tree as it is."""

import concurrent.futures
import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEEDED = ("torch", "numpy", "setuptools", "Cython")
_BUILD_S = 240


class CannotRun(Exception):
    pass


def prepare(folder: Path, wheels: list[Path]) -> dict[str, str]:
    """Returns the environment in which Python finds what was built."""
    library = folder / "lib"
    for package in ("collator/slabloader", "supervisor/slabwatch", "tools/gpu"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / package, library / Path(package).name, ignore=ignored)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(library)
    sys.path.insert(0, str(library))
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        raise CannotRun(
            f"{sys.executable} lacks {', '.join(missing)}. On a machine with a network, run `pip download "
            f"--no-deps {' '.join(missing)}`, and give the wheels to this command as arguments."
        )
    for stand_in in (ROOT / "tools/gpu/stand_ins").glob("*.py"):
        if importlib.util.find_spec(stand_in.stem) is None:
            shutil.copy(stand_in, library)
    path = os.pathsep.join(filter(None, [str(library), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def compile_modules(folder: Path, environment: dict[str, str]) -> None:
    """Each in a folder of its own, since two modules may compile the same C file."""

    def compile_one(bridge: Path) -> None:
        name = ".".join(bridge.relative_to(ROOT / "csrc/bridges").with_suffix("").parts)
        shutil.copytree(ROOT / "csrc", folder / name / "csrc")
        shutil.copy(ROOT / "setup.py", folder / name)
        done = subprocess.run(
            [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", folder / "lib"],
            cwd=folder / name,
            env={**environment, "SLABLOADER_BUILD_ONLY": name},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_BUILD_S,
        )
        if done.returncode:
            raise CannotRun(
                f"{done.stdout[-2000:]}\n{name} did not compile. That needs a C compiler, Python's headers, "
                "Cython 3.1 and NumPy."
            )

    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, (ROOT / "csrc/bridges").rglob("*.pyx")))
