"""LitData and Mosaic streaming, on local files: each sample comes once, or the error names their loader."""

import importlib.util
import itertools
import os
import signal
import sys
from pathlib import Path

import pytest

from slabloader import DataLoader, WorkerError
from tests.loader.helpers import TorchLoader, logged

ROOT, ROWS = Path(__file__).parents[2], 120
PERSISTENT = {"num_workers": 2, "persistent_workers": True}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def litdata_stream(tmp_path, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    from litdata import StreamingDataset
    from litdata.streaming.cache import Cache

    cache = Cache(str(tmp_path), chunk_size=10)
    for row in range(ROWS):
        cache[row] = {"row": row}
    cache.done()
    cache.merge()
    return lambda: StreamingDataset(str(tmp_path), shuffle=True)


def rows(batches):
    return [row for batch in batches for row in batch["row"].tolist()]


def kill_a_worker(iterator):
    os.kill(iterator._workers[0].pid, signal.SIGKILL)


@pytest.mark.parametrize("options", [{"num_workers": 2}, PERSISTENT], ids=str)
def test_litdata_resumes_its_first_epoch_and_later_ones_exactly_or_not_at_all(
    litdata_stream, options, caplog
):
    """With no workers it would leave its own chunks open in this process."""

    def make(kind=DataLoader):
        return kind(litdata_stream(), 5, **options)

    torchs = make(TorchLoader)
    expected, states = [rows(torchs) for _ in range(3)], []
    with make() as loader:
        for epoch in range(2):
            iterator = iter(loader)
            head = rows(itertools.islice(iterator, 3))
            states.append((loader.state_dict(), expected[epoch][15:] + expected[epoch + 1]))
            assert head + rows(iterator) == expected[epoch]
        states.append((loader.state_dict(), expected[2]))
    refused = []
    for at, (state, wanted) in enumerate(states):
        with make() as loader:
            try:
                loader.load_state_dict(state)
                found = rows(itertools.chain(loader, loader))
            except (RuntimeError, ValueError) as error:
                assert "litdata.StreamingDataLoader" in str(error) and not loader.stats()["batches"]
                refused.append(at)
            else:
                assert found[: len(wanted)] == wanted
    assert refused == ([1, 2] if options == PERSISTENT else [])
    assert logged(caplog) == []


def test_a_new_worker_of_litdata_goes_on_only_in_the_right_epoch(litdata_stream):
    torchs = TorchLoader(litdata_stream(), 5, **PERSISTENT)
    with DataLoader(litdata_stream(), 5, **PERSISTENT) as loader:
        for _ in range(2):
            iterator = iter(loader)
            head = rows(itertools.islice(iterator, 0 if loader.stats()["batches"] else 4))
            if head:
                kill_a_worker(iterator)
            assert head + rows(iterator) == rows(torchs)
        kill_a_worker(iterator)
        with pytest.raises(WorkerError, match=r"litdata\.StreamingDataLoader"):
            next(iter(loader))


def check_mosaic_streaming(folder):
    from streaming import MDSWriter, StreamingDataset

    with MDSWriter(out=folder, columns={"row": "int"}, size_limit=1024) as writer:
        for row in range(ROWS):
            writer.write({"row": row})
    with DataLoader(StreamingDataset(local=folder, shuffle=True, batch_size=5), 5, num_workers=2) as loader:
        assert sorted(rows(loader)) == list(range(ROWS))
        iterator = iter(loader)
        next(iterator), next(iterator)
        with pytest.raises(ValueError, match=r"streaming\.StreamingDataLoader"):
            loader.load_state_dict(loader.state_dict())
        kill_a_worker(iterator)
        with pytest.raises(WorkerError, match=r"streaming\.StreamingDataLoader"):
            list(iterator)


@pytest.mark.skipif(not importlib.util.find_spec("streaming"), reason="mosaicml-streaming is not installed")
def test_mosaic_streaming_loads_and_is_neither_resumed_nor_given_a_new_worker(
    programs, tmp_path, monkeypatch
):
    """In a process of its own, since it keeps shared memory until the exit."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = f"import sys, {__name__} as tests; tests.check_mosaic_streaming(sys.argv[1])"
    ended = programs.start(sys.executable, "-c", code, tmp_path / "rows", cwd=ROOT).finish(timeout=200)
    assert ended.code == 0 and "Mend" not in ended.err, ended.err[-6000:]
