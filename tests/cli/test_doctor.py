import contextlib
import resource

import numpy as np
import pytest
import torch

from slabloader.cli import doctor
from slabloader.slabs import cuda
from slabloader.system import cpus
from tests.slabs.conftest import driven_by
from tests.slabs.simulated_gpu import SimulatedGpu


def test_this_machine_works(command):
    result = command("doctor")
    assert result.code == 0 and "PROBLEM" not in result.out
    for check in ("versions", "vector kernels", "shared memory", "CPUs", "memory", "descriptors", "pinning"):
        assert f"\n{check} " in result.out


def test_a_low_descriptor_limit_gets_its_fix(command):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        result = command("doctor")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert result.code == 0 and "512 may be open" in result.out and "Fix for descriptors" in result.out


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/elsewhere", {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_cpu_quota_is_found(command, monkeypatch, tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("slabwatch.cgroups.ROOT", str(tmp_path))
    monkeypatch.setattr("slabwatch.cgroups.MEMBERSHIP", str(tmp_path / "membership"))
    monkeypatch.setattr(cpus, "visible_cpus", lambda: 64)
    result = command("doctor")
    assert "the time of 1.5" in result.out and "OMP_NUM_THREADS at 2" in result.out


def test_little_memory_and_a_gpu_without_a_fence_get_their_fixes(command, monkeypatch):
    monkeypatch.setattr(doctor, "available_memory", lambda: 100 << 20)
    monkeypatch.setattr(cuda.driver, "available", lambda: True)
    monkeypatch.setattr(cuda.driver, "why_no_fence", lambda: "the driver is old")
    result = command("doctor")
    assert result.code == 0 and "prefetch_memory" in result.out and "cuda-bindings" in result.out


@pytest.fixture
def gpu(monkeypatch):
    with driven_by(SimulatedGpu(), monkeypatch) as gpu:
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: gpu.is_pinned(tensor))
        yield gpu


def about(check, result):
    """Returns the check's row of the table, and its fix."""
    return "".join(line for line in result.out.splitlines() if line.startswith((check, f"Fix for {check}")))


@pytest.mark.parametrize(
    ("faults", "state", "detail"),
    [
        ({}, "ok", "pinned in place"),
        ({"registrations_allowed": 0}, "warning", "refused to pin a slab"),
        ({"registrations_allowed": 0, "pin_copy": lambda batch: batch}, "PROBLEM", "is not pinned"),
        ({"pin_copy": torch.zeros_like}, "PROBLEM", "changed as it was pinned"),
    ],
)
def test_pinning_in_place_is_told_from_a_copy_and_from_no_pinning(command, gpu, faults, state, detail):
    vars(gpu).update(faults)
    found = about("pinning", command("doctor"))
    assert found.split()[1] == state and detail in found


@pytest.mark.parametrize(("offset", "detail"), [(0, "did not come by slab"), (1, "changed on its way")])
def test_batches_that_change_or_do_not_come_by_slab_are_a_problem(command, offset, detail, monkeypatch):
    def copying(rows, **options):
        return contextlib.nullcontext([torch.from_numpy(rows + offset)])

    monkeypatch.setattr(doctor, "DataLoader", copying)
    assert detail in about("shared memory", command("doctor"))


def test_a_wrong_conversion_is_a_problem(command, monkeypatch):
    monkeypatch.setattr(doctor, "DataLoader", lambda dataset, **options: [[dataset[:][0] + 1]])
    assert "wrong results" in about("vector kernels", command("doctor"))


def test_an_old_torch_is_a_problem(command, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    found = about("versions", command("doctor"))
    assert found.split()[1] == "PROBLEM" and found.endswith("Install torch 2.6 or later.")


def test_a_file_size_limit_gets_its_fix(command):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        result = command("doctor")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "ulimit -f unlimited" in about("shared memory", result)


@pytest.mark.parametrize("probe", ["uses_exchange_api", "reads_flags_in_place"])
def test_a_slow_way_of_reading_tensors_is_a_warning(command, probe, monkeypatch):
    monkeypatch.setattr(doctor, probe, lambda: False)
    assert "slowly" in about("versions", command("doctor"))


def test_a_problem_fails_the_command_after_every_check_has_run(command, monkeypatch):
    monkeypatch.setattr(doctor, "Collator", lambda: np.zeros_like)
    result = command("doctor")
    assert result.code == 1 and "1 problem: vector kernels" in result.err
    assert "SLABLOADER_KERNELS=portable" in result.out and "pinning" in result.out


def test_with_no_command_the_commands_are_listed(command):
    result = command()
    assert result.code == 2 and all(name in result.err for name in ("run", "compare", "demo", "doctor"))
