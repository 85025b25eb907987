"""WebDataset's pipelines have no state, and most seed their shuffles from the clock."""

import itertools
import json

import pytest
import torch

from slabloader import DataLoader, WorkerError
from tests.loader.datasets import Trouble, kill
from tests.loader.helpers import every_mode, indices_of, logged

SAMPLES = 48

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture
def pipeline(tmp_path):
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as tar:
            for index in range(shard, SAMPLES, 4):
                tar.write({"__key__": str(index), "cls": index})

    def make(kind, note=lambda index: None):
        options = {"shardshuffle": False, "resampled": True} if kind == "resampled" else {"shardshuffle": 4}
        shards = webdataset.WebDataset(f"{tmp_path}/{{0..3}}.tar", detshuffle=kind == "seeded", **options)
        shuffled = shards.compose(webdataset.detshuffle(8, 4)) if kind == "seeded" else shards.shuffle(8)
        return shuffled.decode().to_tuple("cls").map_tuple(lambda index: note(index) or index)

    return make


@every_mode
@pytest.mark.parametrize("kind", ["seeded", "from the clock"])
def test_a_resume_gives_the_rest_of_the_epoch(pipeline, kind, mode, caplog):
    loader = DataLoader(pipeline(kind), 4, **mode)
    first, iterator = indices_of(loader), iter(loader)
    head = indices_of(itertools.islice(iterator, 5))
    state, rest = json.loads(json.dumps(loader.state_dict())), indices_of(iterator)
    resumed = DataLoader(pipeline(kind), 4, **mode)
    resumed.load_state_dict(state)
    assert indices_of(resumed) == rest
    assert sorted(head + rest) == sorted(indices_of(resumed)) == list(range(SAMPLES))
    assert kind == "seeded" or head + rest != first
    assert logged(caplog) == []


def test_a_workers_death_loses_nothing(pipeline, tmp_path):
    loader = DataLoader(
        pipeline("from the clock", Trouble(tmp_path, [5, 30, 47], kill)), 4, num_workers=2, max_retries=3
    )
    assert sorted(indices_of(loader)) == list(range(SAMPLES))
    assert loader.stats()["restarts"] == 3


def test_nor_does_a_death_in_its_first_batch(pipeline, tmp_path):
    dies_once = Trouble(tmp_path, [0], kill)
    loader = DataLoader(pipeline("from the clock", lambda _: dies_once(0)), 4, num_workers=1)
    assert sorted(indices_of(loader)) == list(range(SAMPLES))


def test_a_pipeline_that_was_read_here_still_shuffles_anew_under_torch(pipeline):
    dataset = pipeline("from the clock")
    list(DataLoader(dataset, 4))
    torchs = torch.utils.data.DataLoader(dataset, 4, num_workers=1)
    assert indices_of(torchs) != indices_of(torchs)


@pytest.mark.parametrize("stream_resume", ["auto", "restart"])
def test_an_endless_random_pipeline_needs_a_restart(pipeline, stream_resume):
    read = itertools.count()
    dataset = pipeline("resampled", lambda _: next(read) == 200 and kill())
    batches = itertools.islice(DataLoader(dataset, 4, num_workers=1, stream_resume=stream_resume), 70)
    if stream_resume == "restart":
        assert len(list(batches)) == 70
    else:
        with pytest.raises(WorkerError, match='stream_resume="restart"'):
            list(batches)
