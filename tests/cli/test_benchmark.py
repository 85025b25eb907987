import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs(tmp_path):
    options = "--suites epochs,utilisation,first-batch,collate,teardown --workloads records,volumes "
    options += "--contenders torch-numpy,drop-in,limit"
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "tools.benchmark",
            *options.split(),
            "--rounds=1",
            "--shrink=200",
            "--out",
            tmp_path,
        ],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "| drop-in, default arguments |" in result.stdout and "## The collate call" in result.stdout
    suites = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert 0 < suites["utilisation"]["volumes"]["slabloader, sample seeding"][0] <= 1
    assert "## Goals" in result.stdout and "## The first batch of 50 samples" in result.stdout
    best = suites["epochs"]["best"]["records"]
    assert set(best) == {"torch-numpy", "drop-in", "limit"} and best["drop-in"]["epoch_s"] > 0
