"""The corners of default_collate, one by one. Each gives torch's batch or torch's type of error."""

import array
import collections
import dataclasses
import enum
import functools
import types
import warnings

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from slabloader import Collator
from tests.collate.helpers import as_list, as_stream, assert_like_torch, assert_same, outcome

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")
Box = dataclasses.make_dataclass("Box", ["size"])


class Tagged(torch.Tensor):
    pass


class Row(tuple):
    pass


class Stack(list):
    pass


class Record(dict):
    source = None


class Uncopyable(dict):
    def __copy__(self):
        raise TypeError("no copies")


def ramp(*shape, dtype=torch.float32):
    return torch.arange(1, 1 + int(np.prod(shape))).reshape(shape).to(dtype)


def read_only(data):
    data.flags.writeable = False
    return data


def tensor_cases():
    plain, waves = ramp(2), ramp(2, dtype=torch.complex64) * 1j
    channels_last = ramp(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    quantized = torch.quantize_per_tensor(plain, 0.5, 0, torch.quint8)
    special = {
        "requires_grad": ramp(2).requires_grad_(),
        "Parameter": torch.nn.Parameter(ramp(2)),
        "negative bit": waves.conj().imag,
        "subclass": plain.as_subclass(Tagged),
        "sparse": plain.to_sparse(),
        "nested": torch.nested.nested_tensor([plain]),
        "jagged": torch.nested.nested_tensor([plain], layout=torch.jagged),
        "meta": plain.to("meta"),
        "quantized": quantized,
        "ndarray": plain.numpy(),
        "int": 3,
        "float64": plain.double(),
        "longer": ramp(3),
    }
    for name, item in special.items():
        yield f"{name} first", [item, plain]
        yield f"{name} later", [plain, plain, item]
        yield f"{name} alone", [item, item]
    yield "uint8, int32", [torch.tensor(1, dtype=torch.uint8), torch.tensor(200, dtype=torch.int32)]
    yield "ruined by uint8", [torch.tensor(1, dtype=torch.uint8), torch.tensor(300, dtype=torch.int32)]
    yield "ruined by no sign", [torch.tensor(1, dtype=torch.uint8), torch.tensor(-1, dtype=torch.int8)]
    yield "ruined by float16", [plain.half(), plain * 70_000]
    yield "rounded", [plain, torch.tensor([0.1, float("-inf")], dtype=torch.float64)]
    for shape in ((2, 1, 4, 5), (1, 3, 4, 5), (2, 3, 1, 1), (2, 3, 1, 5), (2, 3, 4, 5, 6)):
        moved = ramp(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        yield f"channels last of {shape}", [moved, moved]
        yield f"one channels last of {shape}", [moved]
    yield "uint8, quantized", [plain.byte(), quantized]
    yield "float16, bfloat16", [plain.half(), plain.bfloat16()]
    yield "int64, float32", [plain.long(), plain]
    yield "bool, int64", [plain.bool(), plain.long()]
    yield "bool, uint8", [plain.bool(), plain.byte()]
    yield "conjugate first", [waves.conj(), waves]
    yield "conjugate later", [waves, waves.conj()]
    yield "channels last", [channels_last, channels_last]
    yield "channels last, then not", [channels_last, channels_last.contiguous()]
    yield "channels last later", [channels_last.contiguous(), channels_last]
    yield "transposed", [ramp(3, 300).T] * 2
    yield "permuted", [ramp(4, 5, 3).permute(2, 0, 1)] * 2
    yield "expanded", [plain.expand(3, 2)] * 2
    yield "0-d", [torch.tensor(1.5)] * 3
    yield "zero-size", [torch.empty(0, 4)] * 3
    yield "float8", [plain.to(torch.float8_e4m3fn)] * 2
    yield "30 axes", [torch.ones([1] * 29 + [2])] * 2


def array_cases():
    plain = np.arange(4.0)
    special = {
        "negative strides": plain[::-1],
        "byte-swapped": plain.astype(">f8"),
        "read-only": read_only(plain.copy()),
        "misaligned": np.ndarray(4, "f8", np.ones(33, "u1"), 1),
        "odd stride": np.ones(4, "f8,u1")["f0"],
        "strings": np.array(list("abcd")),
        "objects": plain.astype(object),
        "datetimes": np.zeros(4, "M8[s]"),
        "structured": np.zeros(4, "i4,i4"),
        "long double": plain.astype(np.longdouble),
        "masked": np.ma.array(plain, mask=[0, 1, 0, 0]),
        "memmap": plain.view(np.memmap),
        "uint16": plain.astype(np.uint16),
        "uint64": plain.astype(np.uint64),
        "list": plain.tolist(),
        "0-d": np.array(2.0),
    }
    for name, item in special.items():
        yield f"{name} array first", [item, plain]
        yield f"{name} array later", [plain, plain, item]
        yield f"{name} array alone", [item, item]
    yield "reversed axis of one item", [plain[:1][::-1]] * 2


def other_cases():
    record = Record(a=1)
    record.source = "disk"
    batches = [
        *([2.5, 1], [1, 2.5], [True, False], [True, 2], [2, True], [Colour.RED, Colour.GREEN]),
        *([1, 0.1, 2**53 + 1], [0.1, 2**53 + 1], [1, 1e39], [1, 0.5, 2**63], [0.5, 2**64], [1, 0.5, True]),
        *([2**63], [1, 2**63], [-(2**63), 2**63 - 1], [1, None], [1, torch.tensor(2)], [float("nan"), -0.0]),
        *([np.float32(1), np.float64(2)], [np.float32(1), 2.5], [np.uint8(1), 300], [np.uint64(1)] * 2),
        *([np.timedelta64(1)], [np.datetime64(1, "s")], [np.longdouble(1)], [1j], [None], [Box(1)], [{1}]),
        *(["a", 1], ("a", "b"), [b"a", b"b"], [np.str_("a")], [np.bytes_(b"a")]),
        *([{"k": "a"}] * 2, [("a",)] * 2, [["a"]] * 2, [Point("a", 1)] * 2, [({"k": "a"},)] * 2),
        [{"a": 1, "b": 2}, {"b": 3, "a": 4, "extra": 5}],
        [{"a": 1, "b": 2}, {"a": 3}],
        [{"a": 1}, collections.defaultdict(int)],
        [collections.Counter(a=1), collections.Counter(a=2)],
        *([types.MappingProxyType({"a": 1})] * 2, [Uncopyable(a=1)] * 2, [record] * 2, [{}, {}]),
        *([Point(1, 2), (3, 4, 5)], [Point(1, 2), (3,)], [Point(1, 2), 3], [[1, 2], [3]], [[1], 2]),
        *([[1, 2], [3, 4]], [Row((1, 2))] * 2, [Stack([1, 2])] * 2, [torch.Size([1, 2])] * 2, [(), ()]),
        *([collections.deque([1, 2])] * 2, [range(2)] * 2, [bytearray(b"ab")] * 2, [[1, 2], np.arange(2)]),
        *([array.array("i", [1, 2])] * 2, []),
    ]
    for batch in batches:
        yield repr(batch), batch


@functools.cache
def cases():
    """Made late, since a jagged tensor imports 80 MB, which would slow the forks of all earlier tests."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nested and quantized tensors warn that they may change
        return dict([*tensor_cases(), *array_cases(), *other_cases()])


@pytest.mark.native
@pytest.mark.usefixtures("either_reader")
def test_in_the_main_process(collate):
    for name, samples in cases().items():
        print(name)  # the last one printed is the one that failed
        assert_like_torch(collate, samples)


def outcomes_in_a_worker(collate, names):
    def collate_case(name):
        result = outcome(collate, cases()[name])
        return type(result) if isinstance(result, Exception) else result

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(DataLoader(names, batch_size=None, num_workers=1, collate_fn=collate_case, timeout=60))


def test_a_worker_gives_what_torchs_does_or_where_that_fails_the_main_processs_result():
    refused = "mappingproxy", "requires_grad", "Parameter"  # no pickle, or no way back for a gradient
    names = [name for name in cases() if not any(word in name for word in refused)]
    results = [outcomes_in_a_worker(collate, names) for collate in (Collator(), default_collate)]
    for name, ours, theirs in zip(names, *results, strict=True):
        print(name)
        in_main = outcome(default_collate, cases()[name])
        if isinstance(theirs, type) and isinstance(in_main, Exception):
            assert issubclass(ours, theirs), name
        else:
            assert_same(ours, in_main if isinstance(theirs, type) or name.startswith("ruined") else theirs)


def test_a_finished_batch_in_place_of_a_list():
    for samples in (np.ones((2, 3)), torch.ones(2, 3), {"x": torch.ones(2)}):
        assert_like_torch(as_list, samples)


def test_a_mapping_keeps_its_attributes(collate):
    first = Record(a=1)
    first.source = "disk"
    assert collate([first, Record(a=2)]).source == "disk"
    assert first == {"a": 1}


def test_gradients_reach_the_samples(collate):
    weights = torch.ones(2, requires_grad=True)
    collate([torch.zeros(2), weights * 3]).sum().backward()
    assert weights.grad.tolist() == [3, 3]


@pytest.mark.parametrize("kind", [Box, int, float, str, dict, tuple, torch.Tensor, np.ndarray, np.float32])
def test_a_registered_handler_is_honoured(collate, monkeypatch, kind):
    parts = [Box(1), 1, True, 2.0, "a", {"k": 1}, (1,), torch.ones(2), np.ones(2), np.float32(1)]
    monkeypatch.setitem(default_collate_fn_map, Box, lambda batch, collate_fn_map: "boxes")

    def handler(batch, *, collate_fn_map):
        return f"{type(batch).__name__} of {len(batch)} {type(batch[0]).__name__}"

    monkeypatch.setitem(default_collate_fn_map, kind, handler)
    assert not isinstance(assert_like_torch(collate, [parts] * 3), Exception)
    assert_like_torch(collate, [dict(enumerate(parts))] * 3)


def test_the_handlers_are_read_for_each_batch(monkeypatch):
    collator = Collator()
    assert collator([1, 2]).tolist() == [1, 2]
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert collator([1, 2]) == 3


@pytest.mark.native
@pytest.mark.parametrize("odd", [None, "strided", "wider"])
def test_batches_large_enough_for_threads_and_streaming_stores(odd):
    rows = np.random.default_rng(0).integers(0, 256, (4200, 1031), dtype=np.uint8)
    samples = list(rows)
    if odd:
        samples[4000] = np.repeat(rows[0], 2)[::2] if odd == "strided" else rows[0].astype(np.int16)
    for collate in (as_list, as_stream):
        assert_like_torch(collate, samples)


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128])
def test_large_images_with_their_channels_moved(collate, dtype):
    assert_like_torch(collate, [ramp(150, 160, 3, dtype=dtype).permute(2, 0, 1)] * 2)


def test_tangents_reach_the_batch(collate, monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or the first dual tensor has torch compile for seconds
    with forward_ad.dual_level():
        rows = [forward_ad.make_dual(ramp(2), ramp(2) * factor) for factor in (2, 3)]
        for batch in (collate(rows), collate(rows, {(): 0})):
            assert forward_ad.unpack_dual(batch).tangent.tolist() == [[2, 4], [3, 6]]


def test_numbers_and_arrays_go_to_the_default_device(collate):
    samples = [(1, np.ones(2), ramp(2))] * 2
    with torch.device("meta"):
        assert [field.is_meta for field in collate(samples)] == [
            each.is_meta for each in default_collate(samples)
        ]
        assert collate(samples)[0].is_meta
