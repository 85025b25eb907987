"""A state of every format version loads, and gives the batches of an unbroken run."""

import itertools
import json

import pytest

from slabloader.loader.state.format import VERSION
from tests.collate.helpers import assert_same
from tests.loader.helpers import logged, seed_all
from tests.loader.stored_states import FIXTURES, LOADERS, batches_of

STORED = [(name, version) for name, (*_, first) in LOADERS.items() for version in range(first, VERSION + 1)]


@pytest.mark.parametrize(("name", "version"), STORED)
def test_a_stored_state(name, version, caplog):
    make, done, _ = LOADERS[name]
    seed_all()
    expected = list(itertools.islice(batches_of(make()), done, done + 12))
    seed_all(9)
    loader = make()
    loader.load_state_dict(json.loads((FIXTURES / f"state-{version}-{name}.json").read_text()))
    assert_same(list(itertools.islice(batches_of(loader), 12)), expected)
    assert len(logged(caplog)) == ((name, version) == ("replayed", 1))  # that one has no checksum
