import pytest

import slabloader
from slabloader.loader.checks import runner
from slabloader.loader.checks.base import TO_TURN_OFF
from tests.loader.helpers import logged


@pytest.fixture
def said(caplog, monkeypatch):
    """Gives the checks' warnings so far."""
    monkeypatch.delenv("SLABLOADER_CHECKS", raising=False)
    monkeypatch.setattr(runner, "_SAID", set())
    return lambda: [text for text in logged(caplog) if TO_TURN_OFF in text]


@pytest.fixture
def warnings_of(said):
    """Runs a loader for some epochs."""

    def run(dataset, batch_size=4, num_workers=2, epochs=2, **arguments):
        with slabloader.DataLoader(dataset, batch_size, num_workers=num_workers, **arguments) as loader:
            for epoch in range(epochs):
                if hasattr(type(dataset), "set_epoch"):
                    dataset.set_epoch(epoch)
                assert list(loader)
        return said()

    return run
