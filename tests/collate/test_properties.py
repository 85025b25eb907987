"""Random samples against default_collate. A `maker` turns a random generator into one sample."""

import collections
import types

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slabloader.slabs._field import DTYPES
from tests.collate.helpers import as_list, as_stream, assert_like_torch

pytestmark = pytest.mark.usefixtures("either_reader")
seeded = settings(
    max_examples=80, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

Pair = collections.namedtuple("Pair", "left right")
NUMPY_DTYPES = [np.dtype(code) for code in "?bBhHiIlLqQefdFD"]
TORCH_DTYPES = sorted(DTYPES - {torch.complex32}, key=str)  # that one warns when it is made


def random_bytes(random, count, is_bool):
    return random.integers(0, 2 if is_bool else 256, count, dtype=np.uint8)


@st.composite
def layouts(draw, shape):
    """(strides, storage size) in items: any order of axes, with gaps and broadcast axes."""
    strides, size = [0] * len(shape), 1
    channels_last = [1, *range(len(shape) - 1, 1, -1), 0] if len(shape) > 1 else list(range(len(shape)))
    plain = list(reversed(range(len(shape))))
    steps = st.sampled_from([1, 1, 1, 2, 0]) if draw(st.booleans()) else st.just(1)
    for axis in draw(st.just(plain) | st.just(channels_last) | st.permutations(plain)):
        step = draw(steps)
        strides[axis] = size * step
        size *= max(1, shape[axis] * step)
    return strides, size


any_shape = st.lists(st.sampled_from([2, 3, 1, 5, 2, 3, 1, 0]), max_size=5)


@st.composite
def arrays(draw, shapes=any_shape):
    shape = draw(shapes)
    choices = draw(st.lists(layouts(shape), min_size=1, max_size=2))
    dtype = draw(st.sampled_from(NUMPY_DTYPES) | st.sampled_from(TORCH_DTYPES))

    def make(random):
        strides, size = choices[random.integers(len(choices))]
        data = random_bytes(random, (size + 1) * dtype.itemsize, str(dtype).endswith("bool"))
        if isinstance(dtype, torch.dtype):
            return torch.from_numpy(data).view(dtype).as_strided(shape, strides, 1)
        return np.ndarray(shape, dtype, data, dtype.itemsize, [step * dtype.itemsize for step in strides])

    return make


scalars = st.sampled_from(
    [
        lambda random: int(random.integers(-(2**63), 2**63)),
        lambda random: int(random.integers(100)),
        lambda random: random.normal(),
        lambda random: bool(random.integers(2)),
        lambda random: str(random.integers(100)),
        lambda random: random.bytes(2),
        *(lambda random, kind=dtype.type: kind(random.integers(100)) for dtype in NUMPY_DTYPES),
    ]
)


def containers(children):
    def sequence(kind, makers):
        return lambda random: kind(make(random) for make in makers)

    def mapping(kind, makers):
        return lambda random: kind({key: make(random) for key, make in makers.items()})

    mappings = [dict, dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]
    fields = st.dictionaries(st.sampled_from(["a", "b", 0, 1]), children, max_size=3)
    return (
        st.builds(sequence, st.sampled_from([tuple, list, collections.deque]), st.lists(children, max_size=3))
        | st.builds(sequence, st.just(Pair._make), st.tuples(children, children))
        | st.builds(mapping, st.sampled_from(mappings), fields)
    )


makers = st.recursive(scalars | arrays(), containers, max_leaves=5)
oddities = st.sampled_from([None, 2**63, -(2**70), 1j, "text", (), {}, object()]).map(lambda it: lambda _: it)


def samples_of(make, count):
    random = np.random.default_rng(count)
    return [make(random) for _ in range(count)]


def check(samples):
    assert_like_torch(as_list, samples)
    assert_like_torch(as_stream, samples)


def with_one_part_replaced(sample, odd, draw):
    if isinstance(sample, dict) and sample and draw(st.integers(0, 5)):
        key = draw(st.sampled_from(list(sample)))
        return {**sample, key: with_one_part_replaced(sample[key], odd, draw)}
    if isinstance(sample, tuple | list) and sample and draw(st.integers(0, 5)):
        parts, at = list(sample), draw(st.integers(0, len(sample) - 1))
        parts[at] = with_one_part_replaced(parts[at], odd, draw)
        return parts
    return odd


@seeded
@given(makers, st.integers(1, 5))
def test_nested_samples(make, count):
    check(samples_of(make, count))


@pytest.mark.native
@seeded
@given(arrays(), st.integers(1, 4))
def test_dtypes_and_strides(make, count):
    check(samples_of(make, count))


@seeded
@given(arrays(st.lists(st.integers(1, 3), min_size=4, max_size=5)), st.integers(1, 3))
def test_layouts_that_torch_may_take_for_channels_last(make, count):
    check(samples_of(make, count))


@seeded
@given(makers, makers | oddities, st.integers(2, 5), st.data())
def test_a_late_odd_sample(make, make_odd, count, data):
    samples = samples_of(make, count)
    row = data.draw(st.integers(1, count - 1))
    samples[row] = with_one_part_replaced(samples[row], samples_of(make_odd, 1)[0], data.draw)
    check(samples)


@seeded
@given(st.lists(st.integers(1, 3), max_size=4), st.data())
def test_a_late_sample_of_another_dtype(shape, data):
    make, make_odd = (data.draw(arrays(st.just(shape)) | scalars) for _ in range(2))
    check([*samples_of(make, 3), *samples_of(make_odd, 1), *samples_of(make, 1)])
