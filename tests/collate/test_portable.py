"""The portable Builder gives the compiled one's batch, or its error, whatever a dataset reuses."""

import collections
import itertools

import numpy as np
import pytest
import torch

from slabloader import Pad
from slabloader.collate import _builder, portable
from slabloader.collate.padding import pad_tree
from tests.collate.helpers import assert_same, outcome

Pair = collections.namedtuple("Pair", "left right")
ROWS = 5


class Tagged(torch.Tensor):
    pass


BUFFERS = {
    "array": lambda: np.zeros(3),
    "masked array": lambda: np.ma.zeros(3),
    "scalar array": lambda: np.zeros(()),
    "reversed array": lambda: np.zeros(3)[::-1],
    "big-endian array": lambda: np.zeros(3, ">i4"),
    "tensor": lambda: torch.zeros(3),
    "channels last": lambda: torch.zeros(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda: torch.zeros(3, dtype=torch.cfloat).conj(),
    "subclass": lambda: torch.zeros(3).as_subclass(Tagged),
    "list": lambda: [0, 0],
}


def samples(new_buffer, buffers, container):
    """Takes turns among that many buffers, inside one container that is reused too."""
    ring, record = [new_buffer() for _ in range(buffers)], {} if container is dict else [None] * 2
    for row in range(ROWS):
        buffer = ring[row % buffers]
        if isinstance(buffer, list):
            buffer[:] = [row + 1] * 2
        else:
            buffer[...] = row + 1
        record[0], record[1] = buffer, f"row {row}"
        yield record


def built(module, stream, pad=None, streaming=True):
    def build(stream):
        builder = module.Builder(None, ROWS + 1, pad_tree(pad), streaming)
        for sample in stream:
            builder.append(sample)
        return builder.finish([f"file {row}" for row in range(ROWS)])

    return outcome(build, stream)


def assert_same_outcome(ours, native):
    if isinstance(native, Exception):
        assert (type(ours), str(ours)) == (type(native), str(native))
    else:
        assert_same(ours, native)


def test_a_reused_buffer_gives_each_samples_own_values():
    rows, names = built(portable, samples(BUFFERS["array"], 1, list))
    assert rows[:, 0].tolist() == [1, 2, 3, 4, 5] and names == tuple(f"row {row}" for row in range(ROWS))


@pytest.mark.parametrize("kind", BUFFERS)
def test_values_are_taken_when_the_compiled_builder_takes_them(kind):
    for buffers, container, pad in itertools.product((1, 2, ROWS), (dict, list), (None, {0: -1})):
        assert_same_outcome(
            *(built(it, samples(BUFFERS[kind], buffers, container), pad) for it in (portable, _builder))
        )


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("stream", "pad"),
    [
        ([], None),
        ([1] * (ROWS + 2), None),
        ([Pair(1, "a"), Pair(2.5, "b")], None),
        ([Pair(1, 2), (3,)], None),
        ([collections.OrderedDict(x=range(2))] * 2, None),
        ([{"x": np.ones(2), "y": 1}, {"x": np.ones(3)}], None),
        ([{"x": 1}, {"y": 1}], None),
        ([[1, 2], [3]], None),
        ([[1, 2], 3], None),
        ([None, None], None),
        ([{"x": [1]}, {"x": [2, 3]}], {"x": Pad(side="left", mask="mask", lengths="lengths")}),
        ([{"x": [1]}], {"y": 0}),
        ([[], []], {(): 0}),
        ([[], []], {(): 0.5}),
    ],
)
def test_structures_and_errors(stream, pad, streaming):
    assert_same_outcome(*(built(it, stream, pad, streaming) for it in (portable, _builder)))
