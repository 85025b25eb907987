import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.benchmark.isolation import TrialFailed
from tools.benchmark.pipelines.suite import check_equal
from tools.benchmark.pipelines.trainer import described


def test_the_benchmark_runs(tmp_path):
    options = "--workloads records,volumes --contenders torch,drop-in --rounds 2 --shrink 200"
    command = [sys.executable, "-m", "tools.benchmark", *options.split(), "--out", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "| `records`: " in result.stdout and "## Goals" in result.stdout
    suites = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert all(
        0 < share <= 1
        for share in suites["utilisation"]["volumes"]["torch's loader, with those options as flags"]
    )
    assert {each["contender"] for each in suites["epochs"] if each["epoch_s"] > 0} == {"torch", "drop-in"}


def test_the_pipelines_check_sees_values_strides_lengths_and_generators():
    def epoch(*batches, generators="same"):
        return {"batches": [described({"x": each}) for each in batches], "generators": generators}

    grid = torch.ones(2, 2)
    check_equal(epoch(grid), epoch(grid.clone()))
    for other in (epoch(-grid), epoch(grid.T), epoch(grid, grid), epoch(grid, generators="other")):
        with pytest.raises(TrialFailed):
            check_equal(epoch(grid), other)
