"""What depends on the passing of time, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from slabwatch import cgroups, core, linux


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (core, linux):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_suspended_machine_hardly_counts_as_silence(clock):
    stall_clock, counted = core.StallClock(60), []
    for gap in (1, 3600, 1):
        clock.now += gap
        counted.append(stall_clock.tick())
    assert counted == [1, 2, 1]


@pytest.mark.parametrize(("periods", "is_ours"), [(1, True), (2, False)])
def test_an_old_oom_kill_was_someone_elses(clock, monkeypatch, tmp_path, periods, is_ours):
    (counter := tmp_path / "memory.events").write_text("oom_kill 4\n")
    monkeypatch.setattr(cgroups, "oom_counter_file", lambda: str(counter))
    kills = linux.OomKills()
    counter.write_text("oom_kill 5\n")
    for _ in range(periods):
        clock.now += kills.MEMORY_S + 1
        kills.forget_old()
    assert kills.claim() == is_ours
