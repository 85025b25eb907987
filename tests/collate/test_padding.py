import collections
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from slabloader import CollateError, Collator, Pad
from slabloader.collate import portable
from slabloader.collate.padding import pad_tree
from tests.collate.helpers import as_list, as_stream, assert_same
from tests.collate.test_properties import seeded

Clip = collections.namedtuple("Clip", "audio label")
FORMS = {
    "tensor": lambda row: row,
    "strided": lambda row: torch.stack([row, row], -1)[..., 0],
    "array": lambda row: row.numpy(),
    "list": lambda row: row.tolist(),
}


def as_portable(samples, pad):
    builder = portable.Builder(None, len(samples), pad_tree(pad), False)
    builder.extend(samples)
    return builder.finish()


@pytest.mark.native
@seeded
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    trailing=st.lists(st.integers(1, 3), max_size=2),
    dtype=st.sampled_from(
        [torch.int64, torch.float32, torch.uint8, torch.bool, torch.int16, torch.float64, torch.complex128]
    ),
    form=st.sampled_from(list(FORMS)),
    side=st.sampled_from(["right", "left"]),
    multiple=st.sampled_from([1, 4]),
    value=st.sampled_from([0, 1, -100]),
)
def test_it_equals_pad_sequence(lengths, trailing, dtype, form, side, multiple, value):
    if form == "list":  # which has no dtype or shape but what its items show
        dtype, lengths = torch.tensor(torch.ones(1, dtype=dtype).tolist()).dtype, [*lengths, 1]
    if dtype in (torch.uint8, torch.bool):
        value = min(abs(value), 1)
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(0, 99, (length, *trailing), generator=generator).to(dtype) for length in lengths]

    def padded(rows, value):
        widest = rows[0].new_zeros((-(-max(lengths) // multiple) * multiple, *rows[0].shape[1:]))
        return pad_sequence([*rows, widest], True, value, side)[:-1]

    expected = {
        "x": padded(rows, value),
        "mask": padded([torch.ones(length, dtype=torch.bool) for length in lengths], 0),
        "lengths": torch.tensor(lengths),
        "y": torch.ones(len(rows), dtype=torch.int64),
    }
    pad = {"x": Pad(value, side=side, multiple_of=multiple, mask="mask", lengths="lengths")}
    for collate in (as_list, as_stream, as_portable):
        assert_same(collate([{"x": FORMS[form](row), "y": 1} for row in rows], pad), expected)


@pytest.mark.native
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["array", "list"])
def test_no_stale_byte_shows_in_a_reused_slab(form, side):
    collator = Collator(pad={"x": Pad(side=side, mask="mask")})

    def batch_of(*lengths):
        return collator([{"x": FORMS[form](torch.full((length,), -1))} for length in lengths])

    long = batch_of(40_000, 40_000)
    places = {tensor.data_ptr() for tensor in long.values()}
    del long
    short = batch_of(39_000, 1)
    assert {tensor.data_ptr() for tensor in short.values()} == places
    assert short["x"].count_nonzero() == short["mask"].sum() == 39_001


@pytest.mark.parametrize(
    ("wrap", "field"),
    [
        (lambda row: row, ()),
        (lambda row: (7, row), 1),
        (lambda row: (7, row), -1),
        (lambda row: Clip(row, 7), "audio"),
        (lambda row: {"a": [7, {"b": row}]}, ("a", 1, "b")),
        (lambda row: collections.UserDict(a=row), "a"),
    ],
)
def test_ways_to_name_a_field(wrap, field):
    for collate in (as_list, as_stream, as_portable):
        batch = collate([wrap([1]), wrap([2, 3])], {field: 9})
        assert_same(batch, as_list([wrap(np.array([1, 9])), wrap(np.array([2, 3]))]))


@pytest.mark.native
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[], torch.ones(1, 4)], torch.tensor([[[0.0] * 4], [[1.0] * 4]])),
        ([np.zeros((0, 4), "f4")] * 2, torch.zeros(2, 0, 4)),
        ([[], []], torch.zeros(2, 0, dtype=torch.int64)),
        ([[1, 2.5], [3]], torch.tensor([[1, 2.5], [3, 0]])),
        ([(1, 2), np.array([3], "u1")], torch.tensor([[1, 2], [3, 0]])),
        ([np.array([2, 1])[::-1], np.array([3], ">i8")], torch.tensor([[1, 2], [3, 0]])),
        ([torch.ones(2).bfloat16(), torch.ones(1).bfloat16()], torch.tensor([[1, 1], [1, 0]]).bfloat16()),
    ],
)
def test_rows_that_are_empty_or_of_mixed_kinds(collate, rows, expected):
    assert_same(collate(rows, {(): 0}), expected)


@pytest.mark.native
@pytest.mark.parametrize(
    ("samples", "pad", "words"),
    [
        ([{"a": [1]}], {"b": 0}, r'pad names batch\["b"\], which the samples lack. .*: "a"'),
        ([{"a": 1}], {"a": 0}, "sample 0 has no plain first axis"),
        ([{"a": [1]}, {"a": None}], {"a": 0}, "sample 1 is not an array or a list of numbers"),
        ([[1], [1, 2**63]], {(): 0}, "sample 1 is not an array or a list of numbers"),
        ([np.ones((1, 4)), np.ones((2, 5))], {(): 0}, "may differ in size"),
        ([np.ones(1, "u1")], {(): -1}, "the pad value -1 does not fit torch.uint8"),
        ([[1]], {(): 0.5}, "the pad value 0.5 does not fit torch.int64"),
        ([torch.ones([1] * 30)], {(): 0}, "30 axes cannot be padded"),
        ([{"a": [1], "b": 1}], {"a": Pad(mask="b")}, "already in use"),
        ([([1],)], {0: Pad(lengths="n")}, "return this sample as a dict"),
    ],
)
def test_samples_that_cannot_be_padded(collate, samples, pad, words):
    with pytest.raises(CollateError, match=words):
        collate(samples, pad)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: Pad("0"), TypeError),
        (lambda: Pad(side="both"), ValueError),
        (lambda: Pad(multiple_of=0), ValueError),
        (lambda: Pad(mask=True), TypeError),
        (lambda: Collator(pad=0), TypeError),
        (lambda: Collator(pad={"a": None}), TypeError),
        (lambda: Collator(pad={"a": 0, ("a", "b"): 0}), ValueError),
        (lambda: Collator(pad={(): Pad(mask="mask")}), ValueError),
    ],
)
def test_bad_arguments(make, kind):
    with pytest.raises(kind, match=r"(?i)pad|mask"):
        make()


@pytest.mark.parametrize(("side", "multiple"), [("right", None), ("left", 8)])
def test_it_equals_hugging_faces_collator(side, multiple):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tokenizers = pytest.importorskip("tokenizers")
        from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2, "_": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="_",
        padding_side=side,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
    samples = [{**tokenizer("a b c " * count), "labels": count} for count in (1, 4, 2, 0, 3, 3)]
    values = {
        "input_ids": tokenizer.pad_token_id,
        "token_type_ids": tokenizer.pad_token_type_id,
        "attention_mask": 0,
    }
    ours = Collator(pad={key: Pad(it, side=side, multiple_of=multiple or 1) for key, it in values.items()})
    theirs = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)
    expected = [dict(batch) for batch in DataLoader(samples, 3, collate_fn=theirs)]
    assert_same(list(DataLoader(samples, 3, collate_fn=ours, num_workers=1)), expected)


@pytest.mark.native
@pytest.mark.parametrize("value", [0.5, -float("inf")])
@pytest.mark.parametrize("collate", [as_list, as_stream, as_portable])
def test_a_batch_of_empty_lists_takes_a_filler_that_is_no_int(collate, value):
    assert_same(collate([[], []], {(): value}), torch.empty(2, 0))


@pytest.mark.native
@pytest.mark.parametrize("collate", [as_list, as_stream, as_portable])
def test_dtypes_that_do_not_promote_are_named(collate):
    with pytest.raises(CollateError, match=r'batch\["x"\]: sample 1 is torch.int32.*torch.uint16'):
        collate([{"x": np.ones(1, np.uint16)}, {"x": np.ones(2, np.int32)}], {"x": 0})


def test_the_sign_of_a_zero_filler_is_kept(collate):
    rows = [torch.ones(1), torch.ones(2)]
    assert [bool(collate(rows, {(): zero})[0, 1].signbit()) for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", [lambda row: row, list, lambda row: [list(part) for part in row]])
def test_gradients_reach_the_rows(collate, side, form):
    rows = [torch.ones(length, 2, requires_grad=True) for length in (1, 3)]
    batch = collate([{"x": form(row)} for row in rows], {"x": Pad(9, side=side, mask="mask")})
    (batch["x"] * torch.arange(3)[:, None]).sum().backward()
    assert [row.grad[:, 0].tolist() for row in rows] == [[2 if side == "left" else 0], [0, 1, 2]]
    assert (batch["x"][~batch["mask"]] == 9).all()


def test_a_ragged_row_whose_first_part_is_empty_is_refused(collate):
    with pytest.raises(CollateError, match="sample 1 is not an array"):
        collate([[], [[], [1, 2]]], {(): 0})


@pytest.mark.parametrize("collate", [as_list, as_stream, as_portable])
@pytest.mark.parametrize("form", ["tensor", "strided", "array"])
@pytest.mark.parametrize(("side", "multiple"), [("right", 1), ("left", 4)])
def test_several_axes_equal_torchs_pad(collate, form, side, multiple):
    images = [torch.rand(3, height, width) for height, width in [(5, 2), (1, 7), (0, 3), (6, 6)]]
    height, width = (-(-most // multiple) * multiple for most in (6, 7))

    def padded(image, value):
        down, across = height - image.shape[-2], width - image.shape[-1]
        return torch.nn.functional.pad(
            image, (across, 0, down, 0) if side == "left" else (0, across, 0, down), value=value
        )

    pad = Pad(-1, axes=(-1, 1), side=side, multiple_of=multiple, mask="mask", lengths="sizes")
    expected = {
        "x": torch.stack([padded(image, -1) for image in images]),
        "mask": torch.stack([padded(torch.ones(image.shape[1:], dtype=torch.bool), 0) for image in images]),
        "sizes": torch.tensor([image.shape[1:] for image in images]),
    }
    assert_same(collate([{"x": FORMS[form](image)} for image in images], {"x": pad}), expected)


@pytest.mark.parametrize("axes", [(1, 3), (2, -1), -4])
def test_axes_that_a_row_lacks_are_named(axes):
    with pytest.raises(CollateError, match="its rows have the axes 0 to 2"):
        as_list([torch.ones(3, 2, 2)], {(): Pad(axes=axes)})


@pytest.mark.parametrize("axes", [(), "12", (1.0,), True, None])
def test_axes_must_be_whole_numbers(axes):
    with pytest.raises(TypeError, match="axes must be whole numbers"):
        Pad(axes=axes)


def test_an_axis_that_is_not_padded_must_agree_and_gradients_flow_through_several():
    with pytest.raises(CollateError, match=r"Only axes=\(1, 2\) may differ"):
        as_list([torch.ones(3, 2, 2), torch.ones(1, 2, 2)], {(): Pad(axes=[1, 2])})
    rows = [torch.ones(1, 2, requires_grad=True), torch.ones(2, 1, requires_grad=True)]
    (as_list(rows, {(): Pad(axes=(0, 1))}) * 3).sum().backward()
    assert [row.grad.tolist() for row in rows] == [[[3, 3]], [[3], [3]]]
