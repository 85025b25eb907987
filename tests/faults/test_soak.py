import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    command = [sys.executable, "-m", "tools.soak", "--faults", "100"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "100 faults" in done.stdout
