"""A watched attribute behaves as any other."""

import dataclasses

import pytest

from slabloader.loader.checks.watch import Watch


@pytest.mark.parametrize("slots", [False, True])
def test_it_notes_each_instances_read_and_then_leaves(slots):
    kind = dataclasses.make_dataclass("Part", [("level", int, 0)], frozen=True, slots=slots)
    before, read, written = dict(vars(kind)), kind(1), kind(2)
    watch = Watch("level", [read, written])
    assert kind.level is before["level"] and kind(5).level == 5 and not watch.read
    object.__setattr__(written, "level", 3)
    assert (written.level, read.level) == (3, 1)
    assert watch.read == {id(read)} and vars(kind) == before


def test_a_missing_attribute_stays_missing_and_an_idle_instance_is_given_up():
    class Forwarding:
        def __getattr__(self, name):
            return name

    busy, idle = Forwarding(), Forwarding()
    watch = Watch("level", [busy, idle])
    assert not hasattr(Forwarding, "level")
    assert {busy.level for _ in range(100)} == {"level"}
    assert watch.has_given_up and "level" not in vars(Forwarding)
