import collections
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from slabloader import CollateError, Collator
from slabloader.collate._builder import Builder
from slabloader.collate.fallback import MAX_DEPTH
from tests.collate.helpers import assert_like_torch, assert_same

pytestmark = pytest.mark.native


def nested(depth):
    sample = 1
    for _ in range(depth):
        sample = [sample]
    return sample


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_shapes_that_differ(collate, zeros):
    with pytest.raises(CollateError) as caught:
        collate([{"boxes": zeros((rows, 4))} for rows in (2, 2, 3, 5)])
    assert str(caught.value) == (
        'batch["boxes"]: sample 2 has shape (3, 4), but sample 0 has (2, 4). '
        "(stack expects each tensor to be equal size)\n"
        'To pad this field, use Collator(pad={"boxes": 0}).'
    )


@pytest.mark.parametrize(
    "wrap", [lambda row: row, lambda row: (0, row), lambda row: {"a": [0, {'odd "key"': row}]}]
)
@pytest.mark.parametrize("row", [np.ones, lambda length: [1] * length])
def test_the_advice_to_pad_works(collate, wrap, row):
    samples, kind = [wrap(row(2)), wrap(row(3))], np.asarray(row(1)).dtype
    with pytest.raises(CollateError, match="equal size") as caught:
        collate(samples)
    advised = re.search(r"use (Collator\(.*\))\.$", str(caught.value)).group(1)
    assert_same(eval(advised)(samples), collate([wrap(np.array([1, 1, 0], kind)), wrap(np.ones(3, kind))]))


def test_rows_are_named_by_their_labels():
    builder = Builder(None, 2, None, True)
    builder.extend([(np.zeros(2),), (np.zeros(3),)])
    with pytest.raises(CollateError, match=r"batch\[0\]: sample 77 has shape \(3,\), but sample 50 has"):
        builder.finish([50, 77])


@pytest.mark.parametrize(
    ("samples", "kind", "words"),
    [
        ([{"a": 1}, {"b": 1}], KeyError, 'batch["a"]: sample 1 does not have the structure of sample 0'),
        ([(1, 2), None], TypeError, "batch: sample 1 does not have the structure of sample 0"),
        ([{"a": 1}, {"a": None}], CollateError, 'batch["a"]: sample 1 is NoneType, but sample 0 is int'),
        ([[None], [None]], TypeError, "batch[0]: sample 0 is NoneType"),
        ([[1, 2], [1, 2], [1]], CollateError, "batch: sample 2 has length 1, but sample 0 has 2"),
    ],
)
def test_an_error_names_field_and_samples(collate, samples, kind, words):
    with pytest.raises(kind, match=re.escape(words)):
        collate(samples)


def test_an_error_crosses_from_torchs_worker_and_the_epoch_goes_on():
    samples = [np.zeros(size) for size in (20_000, 3, 20_000, 20_000)]
    batches = iter(DataLoader(samples, batch_size=2, num_workers=1, collate_fn=Collator()))
    with pytest.raises(CollateError, match="sample 1 has shape"):
        next(batches)
    assert [batch.shape for batch in batches] == [(2, 20_000)]


def test_a_sample_that_contains_itself(collate):
    loop, mapping = [], {}
    loop += [loop, loop]
    mapping["self"] = mapping
    for sample in (loop, mapping, collections.UserString("its items are its own type")):
        with pytest.raises(RecursionError, match="may contain itself"):
            collate([sample, sample])
    assert isinstance(assert_like_torch(collate, [[1, 2], loop]), Exception)


def test_what_is_nested_too_deeply_is_left_to_torch_but_cannot_be_padded(collate):
    for depth in (MAX_DEPTH, MAX_DEPTH + 1):
        assert not isinstance(assert_like_torch(collate, [nested(depth)] * 2), Exception)
    with pytest.raises(CollateError, match=f"more than {MAX_DEPTH} levels"):
        collate([([1], nested(MAX_DEPTH))], {0: 0})


def test_a_list_that_is_emptied_while_it_is_read(collate):
    class Saboteur(dict):
        def __getitem__(self, key):
            second.clear()
            return 1

    second = [Saboteur(), 2, 3]
    with pytest.raises(CollateError, match="sample 1 has length 1"):
        collate([[{"a": 1}, 2, 3], second])


@pytest.mark.parametrize(
    ("shape", "words"),
    [((1 << 42,), "is available"), ((1 << 61,), "any memory"), ((1 << 61 | 1,), "any memory")],
)
def test_a_batch_that_cannot_fit(collate, shape, words):
    with pytest.raises(MemoryError, match=words):
        collate([torch.zeros(1).expand(shape)] * 2)


def test_bad_arguments():
    with pytest.raises(TypeError, match="Padding goes in pad="):
        Collator({"tokens": 0})
    with pytest.raises(ValueError, match="fn or pad, not both"):
        Collator(list, pad={"tokens": 0})
