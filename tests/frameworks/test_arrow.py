"""Hugging Face's `datasets` under torch's loader is the oracle for what we read from Arrow's buffers."""

import functools
import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch

import slabloader
from tests.collate.helpers import assert_same
from tests.frameworks.tables import WORDS, is_in_slab, random_collator
from tests.frameworks.tables import unchecked as unchecked

DTYPES = [np.dtype(code).name for code in "bhilBHILefd?"]

pytestmark = pytest.mark.filterwarnings(
    "ignore:Creating a tensor from a list", "ignore:`max_length` is ignored", "ignore:The given NumPy array"
)


def random_column(rng, hub):
    """Its feature, and a function that gives a value."""
    dtype = rng.choice(DTYPES)
    value, number = (
        hub.Value(dtype),
        lambda: np.array(rng.random() * 100 - 50 * (dtype[0] != "u")).astype(dtype).item(),
    )

    def lists(*sizes):
        size = rng.randrange(4) if sizes and sizes[0] is None else sizes and sizes[0]
        return [lists(*sizes[1:]) for _ in range(size)] if sizes else number()

    feature, make = rng.choice(
        [
            (value, number),
            (hub.List(value), lambda: lists(None)),
            (hub.List(value), lambda: lists(3)),
            (hub.List(value), lambda: lists(2) + [None] * (rng.random() < 0.1)),
            (hub.LargeList(value), lambda: lists(None)),
            (hub.List(value, length=2), lambda: lists(2)),
            (hub.List(hub.List(value)), lambda: lists(2, 3)),
            (hub.List(hub.List(value)), lambda: lists(None, 2)),
            (hub.List(hub.List(value)), lambda: lists(2, None)),
            (hub.List(hub.List(value, length=2)), lambda: lists(rng.randint(1, 2), 2)),
            (hub.Array2D((2, 3), dtype), lambda: lists(2, 3)),
            (hub.Array3D((None, 1, 2), dtype), lambda: lists(rng.randint(1, 3), 1, 2)),
            (hub.ClassLabel(3), lambda: rng.randrange(3)),
            (hub.Value("string"), lambda: "é" * rng.randrange(3)),
            (hub.Value("large_string"), lambda: "a\0" * rng.randrange(3)),
            ({"inner": value}, lambda: {"inner": number()}),
        ]
    )
    nulls = rng.choice([0, 0, 0, 0.1])
    return feature, lambda: None if rng.random() < nulls else make()


def rearranged(rng, hub, table, folder):
    if rng.random() < 0.5:
        cuts = [0, *sorted(rng.sample(range(1, len(table)), 3)), len(table)]
        table = hub.concatenate_datasets([table.select(range(*ends)) for ends in itertools.pairwise(cuts)])
    if rng.random() < 0.2:
        table.save_to_disk(folder, num_shards=2)
        table = hub.load_from_disk(folder)
    for _ in range(rng.randrange(3)):
        table = rng.choice(
            [
                lambda it: it.shuffle(seed=1, keep_in_memory=True),
                lambda it: it.select(range(1, len(it))),
                lambda it: it.select([rng.randrange(len(it)) for _ in range(12)]),
                lambda it: it.train_test_split(0.2, seed=1)["train"],
            ]
        )(table)
    shown = rng.choice([None, None, rng.sample(table.column_names, rng.randint(1, table.num_columns))])
    table = table.with_format(
        rng.choice([None, "torch", "numpy"]), shown, output_all_columns=rng.random() < 0.3
    )
    return table if rng.random() < 0.8 else torch.utils.data.Subset(table, list(range(len(table)))[::-1])


def epoch(kind, table, collate, **options):
    torch.manual_seed(0)
    iterator, found = iter(loader := kind(table, 4, shuffle=True, collate_fn=collate, **options)), []
    for _ in range(len(loader)):
        try:
            found.append(next(iterator))
        except Exception as error:
            found.append("error" if collate is None else type(error))  # Ours are subclasses.
    return found, torch.rand(1), loader


def described(value):
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return type(value), str(value.dtype), value.shape, value.flags.writeable, value.tobytes()
    if torch.is_tensor(value):
        return str(value.dtype), value.shape, value.stride() if value.numel() else (), repr(value.tolist())
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    return (type(value), list(map(described, value))) if isinstance(value, list | np.ndarray) else repr(value)


@pytest.fixture
def hub(datasets, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would count as a leak.
    datasets.disable_progress_bars()
    return datasets


def test_any_collator_gets_the_librarys_rows(hub, unchecked, tmp_path):
    fast = 0
    for seed in range(400):
        rng = random.Random(seed)
        columns = {name: random_column(rng, hub) for name in "abc"[: rng.randint(1, 3)]}
        data = {name: [make() for _ in range(14)] for name, (_, make) in columns.items()}
        table = hub.Dataset.from_dict(data, hub.Features({name: it[0] for name, it in columns.items()}))
        table = rearranged(rng, hub, table, tmp_path / str(seed))
        for collate in (list, None):
            theirs, ours = (
                epoch(kind, table, collate) for kind in (torch.utils.data.DataLoader, slabloader.DataLoader)
            )
            assert described(ours[0]) == described(theirs[0]), seed
        fast += ours[2].stats()["fast_samples"][0]["fast"]
    assert fast > 200


def random_text(rng, hub):
    shortest = rng.choice([0, 1, 1, 9])
    lengths = [rng.randint(shortest, 9) for _ in range(14)]

    def tokens(dtype, lengths=lengths):
        return hub.List(hub.Value(dtype)), [[rng.randrange(10) for _ in range(length)] for length in lengths]

    columns = {"input_ids": tokens(rng.choice(["int32", "int64", "uint16"]))}
    for name in rng.sample(["attention_mask", "token_type_ids", "special_tokens_mask"], rng.randrange(3)):
        columns[name] = tokens("int8")
    for name in rng.sample(["label", "labels", "labels", "label_ids", "text"], rng.randrange(3)):
        feature, make = random_column(rng, hub)
        columns[name] = rng.choice(
            [
                tokens("int64"),
                tokens("int32", [rng.randrange(6) for _ in lengths]),
                (hub.Value("int32"), lengths),
                (hub.Value("string"), list(map(str, lengths))),
                (feature, [make() for _ in lengths]),
                (feature, [make() for _ in lengths]),
            ]
        )
    features, data = ({name: it[part] for name, it in columns.items()} for part in range(2))
    return hub.Dataset.from_dict(data, hub.Features(features))


def test_known_collators_give_the_librarys_batches_and_draws(hub, transformers, unchecked, tmp_path):
    taken, tokenizer = 0, transformers.BertTokenizer(WORDS)
    for seed in range(700):
        table = rearranged(rng := random.Random(seed), hub, random_text(rng, hub), tmp_path / str(seed))
        theirs, ours = (
            epoch(kind, table, random_collator(random.Random(seed), transformers, tokenizer))
            for kind in (torch.utils.data.DataLoader, slabloader.DataLoader)
        )
        assert_same(ours[:2], theirs[:2])
        taken += any(not isinstance(batch, type) and is_in_slab(batch) for batch in ours[0])
    assert taken > 150


@pytest.fixture
def sentences(hub):
    rows = [[5 + at % 5] * (1 + at % 7) for at in range(24)]
    return hub.Dataset.from_dict(
        {"input_ids": rows, "text": ["x"] * 24, "label": [at % 2 for at in range(24)]}
    )


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "forkserver"}]
)
def test_the_report_names_what_was_fast(transformers, sentences, options):
    table = sentences.remove_columns("text")
    collate = transformers.DataCollatorForLanguageModeling(transformers.BertTokenizer(WORDS), seed=3)
    theirs = epoch(torch.utils.data.DataLoader, table, collate, **options)
    collate.generator = None
    ours = epoch(functools.partial(slabloader.DataLoader, fast_samples="verify"), table, collate, **options)
    assert_same(ours[:2], theirs[:2])
    steps = [(step["name"], step["reason"]) for step in ours[2].stats()["fast_samples"]]
    assert steps == [("Dataset", None), ("DataCollatorForLanguageModeling", None)]
    assert ours[2].stats()["fallbacks"] == {}


def test_changes_between_batches_are_noticed(hub, sentences, monkeypatch):
    iterator = iter(loader := slabloader.DataLoader(sentences, 2, collate_fn=list))
    assert next(iterator) == sentences.__getitems__([0, 1])
    sentences.set_format("torch", ["label"])
    assert next(iterator) == [{"label": torch.tensor(0)}, {"label": torch.tensor(1)}]
    sentences.set_transform(lambda rows: {"n": list(map(len, rows["input_ids"]))})
    assert next(iterator) == [{"n": 5}, {"n": 6}]
    assert loader.stats()["fast_samples"][0]["reason"] == "it has a transform"
    sentences.reset_format()
    iterator = iter(loader)
    next(iterator)
    monkeypatch.setattr(hub.Dataset, "_getitem", lambda self, keys: {"key": keys})
    assert next(iterator) == [{"key": 2}, {"key": 3}]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("index", [-1, 24, -25])
def test_an_odd_index_gets_what_the_library_gives(sentences, shuffled, index):
    table, found = sentences.shuffle(seed=0) if shuffled else sentences, []
    for kind in (torch.utils.data.DataLoader, slabloader.DataLoader):
        try:
            found.append(list(kind(table, batch_sampler=[[0, index]], collate_fn=list)))
        except IndexError:
            found.append(IndexError)
    assert found[0] == found[1]


def test_offsets_that_lead_outside_a_damaged_table_are_not_followed():
    import pyarrow as pa

    from slabloader.known.backend import Chunks, ColumnReader

    offsets = np.array([0, 2, 3, 4], np.int32)
    column = pa.ListArray.from_arrays(pa.array(offsets), pa.array([1, 2, 3, 4]))
    chunks, reader = (
        Chunks([pa.record_batch({"a": column})], 1).exported([0]),
        ColumnReader(0, [-4], np.int64),
    )
    for damage in (1 << 30, -1, 1):
        offsets[2] = damage
        assert reader.read(chunks, [1]) is None and reader.read(chunks, [0])[0].tolist() == [1, 2]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_text_that_is_no_utf8_is_a_bad_sample(hub, on_error):
    import pyarrow as pa

    table = hub.Dataset(pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string()), "n": [0, 1, 2]}))
    loader = slabloader.DataLoader(table, 3, on_error=on_error)
    if on_error == "skip":
        assert [batch["text"] for batch in loader] == [["a", "c"]]
    else:
        with pytest.raises(UnicodeDecodeError):
            list(loader)


def test_long_rows_and_other_columns_are_left_to_the_library(hub):
    for data, words in (
        ({"a": [[0.5] * 5000] * 4}, "too long"),
        ({"a": [{"b": 1}] * 4, "n": [1] * 4}, "'a' is not"),
    ):
        loader = slabloader.DataLoader(hub.Dataset.from_dict(data).with_format("torch"), 2, collate_fn=list)
        assert len(list(loader)) == 2 and words in loader.stats()["fast_samples"][0]["reason"]


def test_a_start_takes_no_memory_that_grows_with_the_table(hub):
    import pyarrow as pa

    part = pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(pa.array(np.arange(4000)), 4)})
    peaks = []
    for parts in (10, 10, 10_000):
        table = hub.Dataset(pa.concat_tables([part] * parts), fingerprint="0").with_format("torch")
        tracemalloc.start()
        (batch,) = slabloader.DataLoader(table, batch_sampler=[[0, len(table) - 1]])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert batch["input_ids"][:, 0].tolist() == [0, 3996] and is_in_slab(batch)
    assert peaks[2] < peaks[1] + 50_000


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("as_list", [False, True])
def test_the_trainer_trains_to_the_same_weights(transformers, sentences, tmp_path, as_list):
    def weights():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=len(WORDS), **sizes)
        )
        settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        collate = transformers.DataCollatorWithPadding(transformers.BertTokenizer(WORDS))
        data = sentences.to_list() if as_list else sentences
        transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **settings), collate, data
        ).train()
        return dict(model.state_dict())

    theirs = weights()
    slabloader.install()
    try:
        assert_same(weights(), theirs)
        report = slabloader.report()[-1]
    finally:
        slabloader.uninstall()
    assert report["fallbacks"] == {} and [step["fast"] for step in report["fast_samples"]] == [
        not as_list,
        True,
    ]


def test_a_loader_that_accelerate_has_prepared(hf, transformers, sentences):
    def batches():
        torch.manual_seed(0)
        table = sentences.remove_columns(["text", "label"])
        collate = transformers.DataCollatorForLanguageModeling(transformers.BertTokenizer(WORDS))
        return list(hf.accelerator().prepare(torch.utils.data.DataLoader(table, 4, True, collate_fn=collate)))

    theirs = batches()
    slabloader.install()
    try:
        assert_same(batches(), theirs)
        assert [step["fast"] for step in slabloader.report()[-1]["fast_samples"]] == [True, True]
    finally:
        slabloader.uninstall()
