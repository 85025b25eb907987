"""Installs a wheel outside the checkout and runs the main job from it: python -m tools.check_wheel WHEEL

The new environment borrows this one's packages through a path file, so torch is not installed twice.
Python does not read the path files of a borrowed folder, so an editable install there stays out of sight.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAIN_JOB = """
import sys, numpy as np, torch, slabloader, slabwatch
from slabloader.collate._views import kernel_name

assert all(package.__file__.startswith(sys.prefix) for package in (slabloader, slabwatch))
samples = list(zip(np.random.default_rng(0).random((30_000, 1, 28, 28), np.float32), range(30_000)))

def epoch(kind, **options):
    torch.manual_seed(0)
    return list(kind(samples, batch_size=10_000, shuffle=True, **options))

expected = epoch(torch.utils.data.DataLoader)
plug_in = epoch(torch.utils.data.DataLoader, num_workers=2, collate_fn=slabloader.Collator())
for batches in (plug_in, epoch(slabloader.DataLoader, num_workers=2)):
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
print(f"The installed wheel gives torch's batches, with {kernel_name()} kernels.")
"""


def missing_files(wheel: Path) -> list[str]:
    names = {name.split(".cpython-")[0] for name in zipfile.ZipFile(wheel).namelist()}
    bridges = ROOT / "csrc/bridges"
    wanted = [path.relative_to(bridges).with_suffix("") for path in bridges.rglob("*.pyx")]
    for source in (ROOT / "collator", ROOT / "supervisor"):
        for pattern in ("*.py", "*.pyi", "py.typed"):
            wanted += [path.relative_to(source) for path in source.rglob(pattern)]
    return sorted({str(path) for path in wanted} - names)


def check(wheel: Path) -> None:
    if missing := missing_files(wheel):
        sys.exit(f"{wheel} lacks {', '.join(missing)}")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        scripts = Path(folder, "bin")

        def run(*command: object) -> None:
            subprocess.run([str(word) for word in command], check=True, cwd=folder, env=environment)

        pip = sys.executable, "-m", "pip", "--python", scripts / "python"
        run(*pip, "install", "--quiet", "--no-index", "--no-deps", wheel.resolve())
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib") + "\n")
        run(scripts / "slabwatch", "run", "--", scripts / "python", "-c", MAIN_JOB)
        run(scripts / "slabloader", "--version")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path)
    check(parser.parse_args().wheel)
