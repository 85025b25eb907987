"""The demo and the benchmark's pipelines, which need torchvision."""

import json
import sys

import pytest

from slabloader.cli import mnist
from tests.supervisor.programs import REPOSITORY


@pytest.mark.timeout(300)
def test_the_demo_trains_to_equal_weights(programs, tmp_path):
    mnist.load().first(600).save_for_torchvision(tmp_path)
    ended = programs.start(sys.executable, "-m", "tools.demo", "--data", tmp_path, cwd=REPOSITORY).finish(280)
    assert ended.code == 0, ended.err
    assert "The weights are equal" in ended.out and "of FashionMNIST ran on slabs" in ended.err


@pytest.mark.timeout(300)
def test_the_benchmark_takes_a_pipeline_through_run_and_its_cache(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    options = ("--workloads", "v2", "--rounds", "1", "--shrink", "48", "--out", tmp_path)
    ended = programs.start(sys.executable, "-m", "tools.benchmark", *options).finish(280)
    assert ended.code == 0, ended.err
    found = json.loads((tmp_path / "results.json").read_text())["suites"]["pipelines"]["v2"]
    assert [len(each) for each in found["seconds"].values()] == [1, 1, 1]
