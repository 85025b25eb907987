"""A state of every format version loads, and gives the batches of an unbroken run."""

import itertools
import json

import pytest

from slabloader.loader.state.format import VERSION
from tests.collate.helpers import assert_same
from tests.loader.datasets import augmented
from tests.loader.helpers import logged, seed_all
from tests.loader.stored_states import FIXTURES, LOADERS, batches_of

STORED = [(name, version) for name, (*_, first) in LOADERS.items() for version in range(first, VERSION + 1)]


@pytest.mark.parametrize(("name", "version"), STORED)
def test_a_stored_state(name, version, caplog, monkeypatch):
    monkeypatch.setenv("SLABLOADER_CHECKS", "0")  # These loops never call set_epoch.
    make, done, _ = LOADERS[name]
    seed_all()
    expected = list(itertools.islice(batches_of(make()), done, done + 12))
    seed_all(9)
    loader = make()
    loader.load_state_dict(json.loads((FIXTURES / f"state-{version}-{name}.json").read_text()))
    assert_same(list(itertools.islice(batches_of(loader), 12)), expected)
    assert len(logged(caplog)) == ((name, version) == ("replayed", 1))  # that one has no checksum


@pytest.mark.parametrize("name", ["replayed", "stream"])
def test_a_state_of_version_2_is_still_confirmed_and_can_be_saved_again(name):
    make, done, _ = LOADERS[name]
    seed_all()
    expected = list(make())[done + 2 :]
    stored = json.loads((FIXTURES / f"state-2-{name}.json").read_text())
    first, second, other = make(), make(), make()
    first.load_state_dict(stored)
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), expected)
    other.dataset.load = lambda index: augmented(index + 1)
    other.load_state_dict(stored)
    with other, pytest.raises(RuntimeError, match="other samples"):
        next(iter(other))
