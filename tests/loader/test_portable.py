import os
import subprocess
import sys
from pathlib import Path


def test_outside_linux_batches_are_right_with_one_warning():
    done = subprocess.run(
        [sys.executable, "-m", "tests.loader.portable_checks"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "SLABLOADER_PORTABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("need Linux") == 1
