"""Hugging Face's collators are the oracle for the code that takes their place."""

import copy
import random

import numpy as np
import pytest
import torch

import slabloader
from slabloader import Collator
from tests.collate.helpers import assert_same
from tests.frameworks.tables import WORDS, is_in_slab, random_collator
from tests.frameworks.tables import unchecked as unchecked

FORMS = [list, list, torch.tensor, np.array, lambda row: torch.tensor(row, dtype=torch.int32)]
ODD_FORMS = [
    tuple,
    lambda row: [float(it) for it in row],
    lambda row: [[it] for it in row],
    lambda row: row[1:],
]
ODD_FORMS += [lambda row: torch.tensor(row).bool(), lambda row: np.array(row, np.uint16), lambda row: []]
ODD_FORMS += [
    lambda row: torch.tensor(row).double(),
    lambda row: torch.tensor(row * 2)[::2],
    lambda row: None,
]
EXTRAS = [int, float, bool, str, torch.tensor, np.int64, lambda it: [it, it], lambda it: torch.tensor(it / 3)]
EXTRAS += [lambda it: torch.tensor([it, it]), lambda it: torch.arange(it), lambda it: it or 0.5, np.float32]
EXTRAS += [np.int32, np.float64, lambda it: [7] * it, lambda it: torch.tensor(it, dtype=torch.int8), np.array]
EXTRAS += [lambda it: it << 63, lambda it: np.arange(2, dtype=np.int16), lambda it: torch.tensor(it > 0)]

pytestmark = pytest.mark.filterwarnings(
    "ignore:Creating a tensor from a list", "ignore:`max_length` is ignored"
)


def rows(*lengths):
    return [{"input_ids": [7] * length, "label": length} for length in lengths]


def outcome(collate, samples):
    torch.manual_seed(0)
    try:
        return collate(copy.deepcopy(samples)), torch.rand(1)
    except Exception as error:
        return type(error), str(error)


def random_samples(rng):
    beside = ["attention_mask", "token_type_ids", "special_tokens_mask", "labels"]
    keys = ["input_ids", *rng.sample(beside, rng.randrange(4))]
    forms = dict.fromkeys(keys, rng.choice(FORMS))
    if rng.random() < 0.2:
        forms[rng.choice(keys)] = rng.choice(FORMS + ODD_FORMS)
    names = rng.sample(["label", "label", "labels", "label_ids", "row"], rng.choice([0, 0, 1, 1, 2]))
    extras = {key: rng.choice(EXTRAS) for key in names}
    order = rng.sample([*keys, *extras], len(keys) + len(extras))

    def sample(length):
        values = {key: form([rng.randrange(9) for _ in range(length)]) for key, form in forms.items()}
        values |= {key: form(rng.randrange(3)) for key, form in extras.items()}
        return {key: values[key] for key in order}

    shortest = rng.choice([0, 1, 1, 9])
    return [sample(rng.randint(shortest, 9)) for _ in range(rng.randint(1, 4))]


def test_every_batch_that_is_taken_over_is_the_collators(transformers, unchecked):
    taken, tokenizer = 0, transformers.BertTokenizer(WORDS)
    for seed in range(1500):
        samples = random_samples(random.Random(seed))
        theirs, ours = (random_collator(random.Random(seed), transformers, tokenizer) for _ in range(2))
        for _ in range(2):  # A collator with a seed makes its generator in the first call.
            expected, found = outcome(theirs, samples), outcome(Collator(ours), samples)
            assert_same(found, expected)
        taken += not isinstance(expected[0], type) and is_in_slab(found[0])
    assert taken > 350


def with_own_padding(hf):
    class OwnPadding(hf.BertTokenizer):
        def _pad(self, *arguments, **keywords):
            return super()._pad(*arguments, **keywords)

    return hf.DataCollatorWithPadding(OwnPadding(WORDS))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda hf: type("OwnCollator", (hf.DataCollatorWithPadding,), {})(hf.BertTokenizer(WORDS)), None),
        (with_own_padding, "this OwnPadding has its own _pad"),
        (
            lambda hf: hf.DataCollatorWithPadding(hf.BertTokenizer(WORDS), return_tensors="np"),
            "torch's tensors",
        ),
    ],
)
def test_other_collators_run_themselves(transformers, make, reason):
    theirs = make(transformers)
    loader = slabloader.DataLoader(rows(1, 3), 2, collate_fn=theirs)
    assert_same(dict(next(iter(loader))), dict(theirs(rows(1, 3))))
    steps = loader.stats()["fast_samples"][1:]
    assert [reason in step["reason"] for step in steps] == [True] * bool(reason)


@pytest.mark.parametrize("name", ["__call__", "pad", "_pad"])
def test_code_that_is_replaced_later_is_noticed(transformers, monkeypatch, name):
    theirs = transformers.DataCollatorWithPadding(transformers.BertTokenizer(WORDS))
    ours, calls = Collator(theirs), []
    assert is_in_slab(ours(rows(1, 3)))
    owner = type(theirs) if name == "__call__" else theirs.tokenizer
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *some, **more: calls.append(name) or stock(*some, **more))
    assert not is_in_slab(ours(rows(1, 3))) and calls


def test_an_unknown_version_and_the_switch_leave_it_alone(transformers, monkeypatch):
    theirs = transformers.DataCollatorWithPadding(transformers.BertTokenizer(WORDS))
    for fast in (True, "verify", False):
        (batch,) = slabloader.DataLoader(rows(1, 3), 2, collate_fn=theirs, fast_samples=fast)
        assert is_in_slab(batch) == bool(fast)
    monkeypatch.setattr(transformers, "__version__", "9.0.0")
    (batch,) = loader = slabloader.DataLoader(rows(1, 3), 2, collate_fn=theirs)
    assert not is_in_slab(batch) and "transformers is 9.0.0" in loader.stats()["fast_samples"][-1]["reason"]


def test_a_difference_is_caught_by_the_self_check_and_raised_by_verify(transformers, monkeypatch):
    monkeypatch.setattr("slabloader.known.same._verdicts", {})
    monkeypatch.setattr("slabloader.known.transformers._Padding.width", lambda self, column: 5)
    theirs = transformers.DataCollatorWithPadding(transformers.BertTokenizer(WORDS))
    assert [Collator(theirs)(rows(1, 3))["input_ids"].shape for _ in range(2)] == [(2, 3)] * 2
    with pytest.raises(ValueError, match="differs from that of DataCollatorWithPadding"):
        list(slabloader.DataLoader(rows(1, 3), 2, collate_fn=theirs, fast_samples="verify"))
