import dataclasses
import io
from pathlib import Path

import numpy as np
import pytest
import torch

from slabloader.cli.comparison import is_noisy
from slabloader.cli.epochs import Timing
from slabloader.cli.fingerprint import fingerprint, first_difference

HEADER = """
import itertools, random, sys, time
import numpy as np, torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

class Data:
    def __init__(self, get=lambda i: (np.full(3, i), random.random(), torch.rand(2), np.random.rand())):
        self.get = get
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return self.get(index)

class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()
"""
EQUAL = "give exactly your loader's batches"


@pytest.fixture
def compare(command):
    def run(loader="DataLoader(Data(), 4)", target="mine.py:make", file="mine.py", more="", options=()):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(f"{HEADER}\n{more}\ndef make():\n    return {loader}\n")
        return command("compare", target, "--rounds", "2", *options)

    return run


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(Data(), 4, shuffle=True, drop_last=True)",
        "DataLoader(Data(), 5, shuffle=True, num_workers=2, persistent_workers=True)",
        "DataLoader(Data(), 4, shuffle=True, generator=torch.Generator().manual_seed(3))",
        "DataLoader(Data(), batch_sampler=BatchSampler(RandomSampler(range(24)), 5, False))",
        "DataLoader(Data(), batch_size=None)",
        "DataLoader(Data(), 4, num_workers=1, collate_fn=lambda batch: tuple(zip(*batch)))",
        "DataLoader(Data(int), 4, num_workers=2, in_order=False)",
        "DataLoader(Endless(), 4)",
        "__import__('slabloader').DataLoader(Data(), 4)",
    ],
)
def test_loaders_of_every_kind_are_compared(compare, loader):
    result = compare(loader, options=("--batches", "30"))
    assert (result.code, result.err) == (0, "")
    for part in (EQUAL, "range", "added memory", "Your dataset:", "What to change next"):
        assert part in result.out


@pytest.mark.parametrize(
    ("seconds", "speed_up", "expected"),
    [((3, 4, 7), 1.25, True), ((3, 4, 4.4), 1.25, False), ((4, 5, 7), 1, False), ((1, 1, 7), 5, False)],
)
def test_a_gain_is_called_noisy_if_the_ranges_overlap(seconds, speed_up, expected):
    yours, other = ([Timing(each, 0.1) for each in rounds] for rounds in ((4.5, 5, 6), seconds))
    assert is_noisy(yours, other, speed_up) is expected


def test_the_advice_names_fallbacks_and_slow_samples(compare):
    get = "lambda i: time.sleep(0.2 * (i == 7)) or {'[red]x': np.zeros(2, 'f4' if i % 2 else 'f8')}"
    result = compare(f"DataLoader(Data({get}), 4)")
    assert "Look at sample 7" in result.out and "SharedCache" in result.out
    assert 'batch["[red]x"] is collated by torch' in result.out


def test_a_difference_fails_with_its_field(compare):
    reused = "row = np.zeros(2)\ndef get(i):\n    row[:] = i\n    return {'row': row}"
    result = compare("DataLoader(Data(get), 4)", more=reused)
    assert result.code == 1 and "batch['row']" in result.err and "reused buffer" in result.err


@pytest.mark.parametrize(
    "order", ["shuffle=True, generator=g", "sampler=RandomSampler(range(24), generator=g)"]
)
def test_a_global_generator_is_rewound_for_each_loader(compare, order):
    assert (
        EQUAL in compare(f"DataLoader(Data(), 4, {order})", more="g = torch.Generator().manual_seed(5)").out
    )


def test_a_full_disk_for_the_output_is_no_traceback(compare, monkeypatch):
    with (
        io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True) as full,
        monkeypatch.context() as patch,
    ):
        patch.setattr("sys.stdout", full)
        result = compare()
    assert result.code == 2 and "No space left" in result.err


def test_a_loader_that_does_not_repeat_itself_is_still_timed(compare):
    result = compare("DataLoader(Data(lambda i: np.random.default_rng().random()), 4)")
    assert result.code == 0 and "differs from itself" in result.out and "speed-up" in result.out


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("mine.py", "mine:make"),
        ("mine.py", "./mine.py::make"),
        ("mine.py", " 'mine.py:make()' "),
        ("src/mine.py", "src.mine:make"),
        ("a:b c/my-train.v2.py", "a:b c/my-train.v2.py:make"),
        ("src/random.py", "src\\random.py:make"),
    ],
)
def test_targets_as_people_type_them(compare, file, target):
    assert EQUAL in compare(target=target, file=file).out


def test_a_file_in_a_package_finds_its_neighbours(compare):
    Path("project").mkdir()
    for name in ("__init__", "sizes"):
        Path(f"project/{name}.py").write_text("BATCH = 6")
    more = "from .sizes import BATCH\nassert len(sys.argv) == 1"
    assert (
        "batch_size=6" in compare("DataLoader(Data(), BATCH)", "project/a.py:make", "project/a.py", more).out
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"target": "mine.py"}, "names no function"),
        ({"target": "other.py:make"}, "other.py does not exist"),
        ({"target": "mine.py:maek"}, "Its functions: make"),
        ({"target": "mine.py:f", "more": "def f(config): pass"}, "'config'"),
        ({"target": "mine.py:f", "more": "f = DataLoader([])"}, "Give a function"),
        ({"more": "def ("}, "SyntaxError"),
        ({"more": "sys.exit(3)"}, "__main__"),
        ({"loader": "Data(), Data()"}, "returned tuple"),
        ({"loader": "1 / 0"}, "make() raised the ZeroDivisionError"),
        ({"loader": "DataLoader(Data(lambda i: {}[i]))"}, "your loader raised the KeyError"),
        ({"loader": "DataLoader(Data(), 99, drop_last=True)"}, "gave no batch"),
        ({"loader": "DataLoader(Data(), sampler=iter(range(9)))"}, "no batch in a later epoch"),
        ({"loader": "__import__('slabloader').DataLoader(Data(), batch_transform=len)"}, "batch_transform"),
        ({"loader": "0", "more": "raise ValueError(chr(27) + '[2J')"}, "ValueError: \\x1b[2J"),
        ({"options": ["\x1b[2J"]}, "arguments: \\x1b[2J"),
    ],
)
def test_what_cannot_be_compared_is_explained(compare, case, message):
    result = compare(**case)
    assert result.code == 2 and message in result.err


@dataclasses.dataclass
class Box:
    value: object


def test_fingerprints_tell_apart_all_that_differs_and_nothing_else():
    def values():
        grid = torch.arange(6.0).reshape(2, 3)
        tensors = [
            grid,
            -grid,
            grid.T,
            grid.reshape(3, 2),
            grid.bfloat16(),
            grid[0, 0],
            grid[:0],
            grid[:1, :1],
        ]
        others = [grid.to_sparse(), grid.numpy(), np.array([None]), Box(grid), Box(-grid), {1}, {"a": 1}]
        return [*tensors, *others, [1], (1,), [1, 2], 1, 1.0, True, float("nan"), "x" * 99, "x" * 98 + "y"]

    for i, one in enumerate(values()):
        for j, other in enumerate(values()):
            assert (first_difference([fingerprint(one)], [fingerprint(other)]) is None) == (i == j)
    assert "torch gives 2" in first_difference([fingerprint(1)] * 2, [fingerprint(1)])
