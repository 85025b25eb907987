"""A rehearsal of tools/gpu_check.py on the simulated device, so that no real GPU is spent on a typo."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import slabloader
from tools.gpu import checks, speed
from tools.gpu.__main__ import run
from tools.gpu.loaders import Ramp, drop_in, on_device, unchanged

TOOL = Path(__file__).parents[2] / "tools/gpu_check.py"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(checks, "LARGE_ROW", 1 << 11)
    monkeypatch.setattr(Ramp.__init__, "__defaults__", (1 << 11, None))
    for name, value in {"WORKERS": 1, "ROUNDS": 1, "BATCH": 8, "BATCHES": 2, "SIDE": 32}.items():
        monkeypatch.setattr(speed, name, value)


@pytest.mark.parametrize("group", ["run", "fallback", "fence", "device", "capture"])
def test_the_checks_pass_and_those_of_a_second_gpu_say_that_they_did_not_run(device, group, capsys):
    if group == "run":
        slabloader.install()
    try:
        assert run(group) == (checks.NOT_RUN if group == "fence" else 0), capsys.readouterr()
    finally:
        slabloader.uninstall()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) >= 6
    assert all(line.startswith("not run " if "second gpu" in line else "ok ") for line in lines)


def test_a_check_that_a_child_cannot_run_is_not_ok(device):
    with pytest.raises(checks.NotRun):
        checks.a_second_gpu_leaves_the_first_unused(drop_in)


def test_without_a_fence_the_checks_of_captures_do_not_run(device, capsys):
    device.missing = "the driver is old"
    assert run("capture") == checks.NOT_RUN and "ok " not in capsys.readouterr().out


def test_the_check_of_run_fails_on_torchs_own_iterator(device):
    with pytest.raises(AssertionError, match="slabloader copied 0 of 48"):
        checks.batches_are_copied_where_torch_copies_them(unchanged)


def test_the_checks_of_forks_pass(device):
    """Without the first two, whose children would use this process's simulated driver."""
    for check, way, workers in checks.runs_of("fork")[4:]:
        check(functools.partial(way, num_workers=workers))
    assert device.registrations


def test_the_timings_are_printed(device, capsys):
    assert run("speed") == 0
    assert capsys.readouterr().out.count("| on_device |") == 2


@pytest.mark.parametrize(
    ("check", "way"),
    [
        (checks.late_copies_on_a_side_stream, drop_in),
        (checks.torch_guards_late_copies, drop_in),
        (checks.late_steps_keep_their_batches, on_device),
        (checks.steps_wait_for_late_copies, on_device),
    ],
)
def test_a_check_fails_on_a_gpu_that_never_stalls(device, check, way, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    with pytest.raises(AssertionError, match="proves nothing"):
        check(way)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has an accelerator")
def test_it_says_that_it_needs_a_gpu():
    done = subprocess.run([sys.executable, TOOL], capture_output=True, text=True)
    assert done.returncode == 2 and "needs an NVIDIA GPU" in done.stderr


def test_it_says_what_to_bring_to_a_bare_machine():
    done = subprocess.run([sys.executable, "-S", TOOL], capture_output=True, text=True)
    assert done.returncode == 2 and "pip download --no-deps torch numpy setuptools Cython" in done.stderr
