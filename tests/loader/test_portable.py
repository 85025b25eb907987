import os
import subprocess
import sys
from pathlib import Path

# Outside Linux no module of ours is built, so an import of one has to fail here too.
WITH_NOTHING_COMPILED = """
import importlib, importlib.machinery as machinery, sys

class Refusal:
    def find_spec(self, name, path=None, target=None):
        spec = machinery.PathFinder.find_spec(name, path) if name.startswith("slab") else None
        if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Refusal())
for name in ("cli.run", "cli.compare", "cli.demo", "cli.doctor", "cli.run_inside"):
    importlib.import_module("slabloader." + name)
importlib.import_module("tests.loader.portable_checks").main()
"""


def test_outside_linux_batches_are_right_with_one_warning():
    done = subprocess.run(
        [sys.executable, "-c", WITH_NOTHING_COMPILED],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "SLABLOADER_PORTABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("need Linux") == 1
