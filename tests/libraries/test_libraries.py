"""Each library gives torch's batches and weights under `slabloader run`, from slabs, without a warning."""

import pytest

pytestmark = pytest.mark.timeout(600)

# For each script: how many scenarios it has, and its loaders' classes. The slowest come first.
LIBRARIES = {
    "huggingface": (6, {"DataLoader"}),
    "ultralytics": (1, {"InfiniteDataLoader"}),
    "timm": (7, {"DataLoader", "MultiEpochsDataLoader"}),
    "lightning": (4, {"DataLoader"}),
    "pyg": (4, {"DataLoader", "NodeLoader"}),
    "webdataset": (3, {"DataLoader"}),
}
# The library's own code makes these batches in the trainer, in ordinary memory.
MADE_IN_THE_TRAINER = {"pyg": ["filtered in the trainer", "persistent"]}
REPLACED = "was killed by SIGKILL"


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library(compare, library):
    scenarios, classes = LIBRARIES[library]
    (in_slabs,), loaders = compare(f"with_{library}.py", warnings=[REPLACED])
    assert any(loader["restarts"] for loader in loaders) == any("killed" in name for name in in_slabs)
    assert len(in_slabs) == scenarios
    assert [name for name, is_in in in_slabs.items() if not is_in] == MADE_IN_THE_TRAINER.get(library, [])
    assert {loader["loader"] for loader in loaders} == classes
    assert [loader for loader in loaders if not loader["accelerated"] or not loader["batches"]] == []
    assert [loader["source"] for loader in loaders if f"with_{library}.py:" not in loader["source"]] == []


def test_monai_whose_thread_workers_stay_on_torch(compare):
    warnings = [REPLACED, "a registered handler for MetaTensor"]
    (in_slabs,), (*others, threads) = compare("with_monai.py", warnings=warnings)
    assert [loader["restarts"] for loader in others] == [0, 0, 2, 0, 0, 0]
    # Without workers, MONAI's own collate_fn stacks in ordinary memory.
    assert [name for name, is_in in in_slabs.items() if not is_in] == ["no workers", "thread workers"]
    assert [loader["accelerated"] for loader in others] == [True] * 6
    assert (threads["loader"], threads["accelerated"]) == ("ThreadDataLoader", False)
    assert "threads" in threads["reason"]
