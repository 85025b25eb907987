"""Limits and counters are found in both versions of cgroups, on a host and in a container."""

import pytest

from slabloader.system import cpus, memory
from slabwatch import cgroups

V2_MEMORY = {
    "pod/box/memory.max": "max",
    "pod/memory.max": "1000",
    "pod/memory.current": "900",
    "pod/memory.stat": "anon 500\nfile 400\ninactive_file 30\nactive_file 4",
}
V1_MEMORY = {
    "memory/pod/memory.limit_in_bytes": "1000",
    "memory/pod/memory.usage_in_bytes": "900",
    "memory/pod/memory.stat": "inactive_file 1\ntotal_inactive_file 30\ntotal_active_file 4",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/memory.usage_in_bytes": "900",
}


@pytest.fixture
def mount(monkeypatch, tmp_path):
    def mount(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "ROOT", str(tmp_path))
    monkeypatch.setattr(cgroups, "MEMBERSHIP", str(tmp_path / "membership"))
    return mount


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param("0::/pod/box", V2_MEMORY, id="v2"),
        pytest.param("5:cpu:/other\n4:memory:/pod/a:b\n0::/", V1_MEMORY, id="hybrid"),
        pytest.param(
            "0::/unseen/here",
            {name.removeprefix("pod/"): text for name, text in V2_MEMORY.items()},
            id="container",
        ),
    ],
)
def test_a_memory_limit_above_this_process_bounds_what_is_available(mount, membership, files):
    mount(membership, files)
    assert list(cgroups.memory_limits()) == [(1000, 134)]
    assert memory.available_memory() == 134


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b/c", {"a/b/c/cpu.max": "max 100000", "a/b/cpu.max": "400 100", "a/cpu.max": "150 100"}),
        (
            "4:cpuset:/other\n3:cpu,cpuacct:/a",
            {
                **{"cpu/a/cpu.cfs_quota_us": "150", "cpu/a/cpu.cfs_period_us": "100"},
                **{"cpu/other/cpu.cfs_quota_us": "50", "cpu/other/cpu.cfs_period_us": "100"},
                **{"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"},
            },
        ),
    ],
)
def test_the_tightest_cpu_quota_counts(mount, monkeypatch, membership, files):
    mount(membership, files)
    monkeypatch.setattr(cpus, "visible_cpus", lambda: 64)
    assert (cgroups.cpu_quota(), cpus.usable_cpus()) == (1.5, 2)


@pytest.mark.parametrize(
    ("membership", "nearest", "others"),
    [
        ("0::/a/b", "a/memory.events", {"memory.events": "oom_kill 9"}),
        ("4:memory:/a", "memory/memory.oom_control", {"memory/a/memory.oom_control": "oom_kill_disable 0"}),
    ],
)
def test_the_nearest_counter_of_oom_kills_is_chosen(mount, tmp_path, membership, nearest, others):
    mount(membership, {nearest: "oom 1\noom_kill 0", **others})
    assert cgroups.oom_counter_file() == str(tmp_path / nearest)


def test_without_cgroups_there_are_no_limits(mount):
    assert (list(cgroups.memory_limits()), cgroups.cpu_quota(), cgroups.oom_counter_file()) == (
        [],
        None,
        None,
    )
    assert memory.available_memory() > 0
