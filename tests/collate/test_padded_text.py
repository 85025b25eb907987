"""Hugging Face's DataCollatorWithPadding is the oracle for the C code that takes its place."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch

from slabloader import Collator
from slabloader.collate import padded_text
from tests.collate.helpers import assert_same

WORDS = {word: number for number, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"])}
FORMS = [list, torch.tensor, np.array, lambda row: torch.tensor(row, dtype=torch.int32)]
ODD_FORMS = [
    tuple,
    lambda row: [float(it) for it in row],
    lambda row: [[it] for it in row],
    lambda row: row[1:],
]
ODD_FORMS += [lambda row: torch.tensor(row).bool(), lambda row: np.array(row, np.uint16), lambda row: []]
EXTRAS = [int, float, bool, str, torch.tensor, np.int64, lambda it: [it, it], lambda it: torch.tensor(it / 3)]
EXTRAS += [lambda it: torch.tensor([it, it]), lambda it: torch.arange(it), lambda it: it or 0.5]


@pytest.fixture(scope="module")
def hf():
    """Imported late, since it would slow the forks of all earlier tests."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        transformers = pytest.importorskip("transformers")
        assert transformers.BertTokenizer and transformers.DataCollatorWithPadding
    return transformers


@pytest.fixture(autouse=True)
def nothing_compared_yet():
    padded_text._agrees.clear()


def rows(*lengths):
    return [{"input_ids": [7] * length, "label": length} for length in lengths]


def outcome(collate, samples):
    try:
        return collate(copy.deepcopy(samples))
    except Exception as error:
        return type(error)


def random_samples(rng):
    keys = [
        "input_ids",
        *rng.sample(["attention_mask", "token_type_ids", "special_tokens_mask"], rng.randrange(4)),
    ]
    forms = dict.fromkeys(keys, rng.choice(FORMS))
    if rng.random() < 0.3:
        forms[rng.choice(keys)] = rng.choice(FORMS + ODD_FORMS)
    extras = {
        key: rng.choice(EXTRAS)
        for key in rng.sample(["label", "labels", "label_ids", "row"], rng.randrange(3))
    }
    order = rng.sample([*keys, *extras], len(keys) + len(extras))

    def sample(length):
        values = {key: form([rng.randrange(2) for _ in range(length)]) for key, form in forms.items()}
        values |= {key: form(rng.randrange(3)) for key, form in extras.items()}
        return {key: values[key] for key in order}

    return [sample(rng.randint(1, 9)) for _ in range(rng.randint(1, 4))]


def test_every_batch_that_is_taken_over_is_the_collators(hf, monkeypatch):
    monkeypatch.setattr(padded_text, "_same", lambda ours, theirs: True)  # which would hide a difference
    rng, tokenizer, taken = random.Random(0), hf.BertTokenizer(WORDS), 0
    for _ in range(600):
        tokenizer.padding_side = rng.choice(["left", "right"])
        tokenizer.model_input_names = rng.choice([["input_ids"], *[["input_ids", "attention_mask"]] * 3])
        theirs = hf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=rng.choice([None, 4]))
        samples = random_samples(rng)
        expected, _, found = [outcome(each, samples) for each in (theirs, Collator(theirs), Collator(theirs))]
        if isinstance(expected, type):
            assert found is expected
        else:
            assert type(found) is type(expected) and found.encodings is expected.encodings is None
            assert_same(dict(found), dict(expected))
            taken += hasattr(found["input_ids"].untyped_storage(), "slab_field")
    assert taken > 150


def with_own_padding(hf):
    class OwnPadding(hf.BertTokenizer):
        def _pad(self, *arguments, **keywords):
            return super()._pad(*arguments, **keywords)

    return hf.DataCollatorWithPadding(OwnPadding(WORDS))


@pytest.mark.parametrize(
    "make",
    [
        lambda hf: type("OwnCollator", (hf.DataCollatorWithPadding,), {})(hf.BertTokenizer(WORDS)),
        with_own_padding,
        lambda hf: hf.DataCollatorWithPadding(hf.BertTokenizer(WORDS), padding="max_length", max_length=5),
        lambda hf: hf.DataCollatorWithPadding(hf.BertTokenizer(WORDS), return_tensors="np"),
    ],
)
def test_other_collators_run_themselves(hf, make):
    ours = Collator(theirs := make(hf))
    for _ in range(2):
        assert_same(dict(ours(rows(1, 3))), dict(theirs(rows(1, 3))))
    assert list(ours.stats()["fallbacks"]["batch"].values()) == [2]


def test_a_collator_that_has_changed_is_noticed(hf, monkeypatch):
    stock = hf.DataCollatorWithPadding.__call__
    monkeypatch.setattr(hf.DataCollatorWithPadding, "__call__", lambda self, some: stock(self, some[::-1]))
    ours = Collator(hf.DataCollatorWithPadding(hf.BertTokenizer(WORDS)))
    assert [ours(rows(1, 3))["labels"].tolist() for _ in range(2)] == [[3, 1]] * 2


def test_an_empty_first_label_does_not_drop_the_others(hf):
    theirs = hf.DataCollatorWithPadding(hf.BertTokenizer(vocab=WORDS))
    ours = Collator(theirs)
    whole, lacking = (
        [{"input_ids": torch.ones(2, dtype=torch.int64), "labels": torch.tensor(each)} for each in labels]
        for labels in ((0.5, 1.5), ([], 2.5))
    )
    assert_same(ours(whole), theirs(whole))
    assert outcome(ours, lacking) is outcome(theirs, lacking) is ValueError
