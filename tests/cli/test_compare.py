import dataclasses
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import slabloader
from slabloader.cli.compare_command import MESSAGES
from slabloader.cli.compare_function import loader_of, main
from slabloader.cli.comparison import Comparison, is_noisy
from slabloader.cli.epochs import Timing
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.fingerprint import fingerprint, first_difference
from tests.faults.helpers import Trainer
from tests.leaks import wait_until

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
EQUAL = "gives exactly your loader's batches"


def write(loader="DataLoader(Data(), 4)", file="mine.py", more=""):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(f"{HEADER}\n{more}\ndef make():\n    return {loader}\n")
    return Path(file)


@pytest.fixture
def compare(monkeypatch, tmp_path):
    """Does in this process what `compare FILE.py:FUNCTION` does in another, and gives the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(*arguments, name="make", **keywords):
        return "\n".join(
            map(str, Comparison(loader_of(write(*arguments, **keywords), name)).run(30, None, 2))
        )

    slabloader.install()
    yield run
    slabloader.uninstall()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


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
    output = compare(loader)
    for part in (EQUAL, "range", "added memory", "Your dataset:", "What to change next"):
        assert part in output


@pytest.mark.parametrize(
    ("seconds", "speed_up", "expected"),
    [((3, 4, 7), 1.25, True), ((3, 4, 4.4), 1.25, False), ((4, 5, 7), 1, False), ((1, 1, 7), 5, False)],
)
def test_a_gain_is_called_noisy_if_the_ranges_overlap(seconds, speed_up, expected):
    yours, other = ([Timing(each, 0.1) for each in rounds] for rounds in ((4.5, 5, 6), seconds))
    assert is_noisy(yours, other, speed_up) is expected


def test_the_advice_names_fallbacks_and_slow_samples(compare):
    get = "lambda i: time.sleep(0.2 * (i == 7)) or {'[red]x': np.zeros(2, 'f4' if i % 2 else 'f8')}"
    output = compare(f"DataLoader(Data({get}), 4)")
    assert "Look at sample 7" in output and "--profile" in output
    assert 'batch["[red]x"] is collated by torch' in output


def test_a_difference_fails_with_its_field(compare):
    reused = "row = np.zeros(2)\ndef get(i):\n    row[:] = i\n    return {'row': row}"
    with pytest.raises(CheckFailed, match=r"batch\['row'\].*reused buffer"):
        compare("DataLoader(Data(get), 4)", more=reused)


def test_a_samplers_own_generator_is_rewound_for_each_loader(compare):
    sampler = "RandomSampler(range(24), generator=torch.Generator().manual_seed(5))"
    assert EQUAL in compare(f"DataLoader(Data(), 4, sampler={sampler})")


def test_a_full_disk_for_the_output_is_no_traceback(command, monkeypatch):
    with (
        io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True) as full,
        monkeypatch.context() as patch,
    ):
        patch.setattr("sys.stdout", full)
        result = command("doctor")
    assert result.code == 2 and "No space left" in result.err


def test_a_loader_that_does_not_repeat_itself_is_still_timed(compare):
    output = compare("DataLoader(Data(lambda i: np.random.default_rng().random()), 4)")
    assert "differs from itself" in output and "speed-up" in output


@pytest.mark.parametrize("file", ["a:b c/my-train.v2.py", "src/random.py"])
def test_a_file_of_any_name_can_send_its_own_classes_from_workers(compare, file):
    more = "import collections\nPair = collections.namedtuple('Pair', 'a b')"
    assert EQUAL in compare("DataLoader(Data(lambda i: Pair(i, i)), 4, num_workers=1)", file, more)


def test_the_command_takes_a_module_of_a_package_and_options_after_it(command):
    write("DataLoader(Data(), BATCH)", "project/a.py", "from .sizes import BATCH\nassert len(sys.argv) == 1")
    for name in ("__init__", "sizes"):
        Path(f"project/{name}.py").write_text("BATCH = 6")
    result = command("compare", "project.a::make()", "--rounds", "2")
    assert (result.code, result.err) == (0, "") and "batch_size=6" in result.out and EQUAL in result.out


SUBCLASSES = """
from torchdata.stateful_dataloader import StatefulDataLoader

__import__("warnings").filterwarnings("ignore", "'set_vital' is deprecated")

class Generates(DataLoader):
    def __iter__(self):
        yield from super().__iter__()

class Own(DataLoader):
    def __iter__(self):
        return iter([0])

class Stays(DataLoader):
    def peek(self):
        return self._iterator._sampler_iter

used = lambda loader: list(loader) and loader
"""


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ("Generates(Data(), 4)", EQUAL),
        ("used(DataLoader(Data(), 4, num_workers=1, persistent_workers=True))", EQUAL),
        ("Own(Data())", "Own uses no iterator of torch"),
        ("Stays(Data())", "stays on its own iterator, because Stays.peek uses"),
        ("StatefulDataLoader(Data(), 4, True)", "loader with fast samples gives exactly"),
    ],
)
def test_a_functions_loader_is_compared_or_explained_however_it_iterates(compare, tmp_path, loader, message):
    file, messages = write(loader, more=SUBCLASSES), tmp_path / MESSAGES
    settings = {"folder": str(tmp_path), "pid": os.getpid(), "limits": (6, None), "rounds": 1}
    messages.touch()
    with Trainer(lambda pipe: main(str(file), "make", json.dumps(settings))):
        assert wait_until(lambda: '"end"' in messages.read_text(), timeout=60)
    assert message in messages.read_text()


def test_the_command_shows_the_error_of_a_function_as_text(command):
    write("0", more="raise ValueError(chr(27) + '[2J')")
    result = command("compare", "mine.py:make")
    assert result.code == 2 and "ValueError: \\x1b[2J" in result.err and "raised the ValueError" in result.err


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"name": "maek"}, "has no maek"),
        ({"name": "f", "more": "f = DataLoader([])"}, "Give a function"),
        ({"more": "sys.exit(3)"}, "__main__"),
        ({"loader": "Data(), Data()"}, "returned tuple"),
        ({"loader": "DataLoader(Data(lambda i: {}[i]))"}, "your loader raised the KeyError"),
        ({"loader": "DataLoader(Data(), 99, drop_last=True)"}, "gave no batch"),
        ({"loader": "DataLoader(Data(), sampler=iter(range(9)))"}, "no batch in a later epoch"),
    ],
)
def test_what_cannot_be_compared_is_explained(compare, case, message):
    with pytest.raises(BadInput, match=message):
        compare(**case)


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


def test_the_flags_that_it_would_advise_are_tried_and_the_best_command_is_given(compare):
    output = compare("DataLoader(Data(lambda i: time.sleep(0.02) or i), 8, shuffle=True)")
    assert "- Tried --concurrency " in output and "as fast, with other random numbers:" in output
    assert output.splitlines()[-1].startswith("  slabloader run --concurrency ")


def test_a_flag_that_gives_other_samples_is_not_advised(compare):
    unsafe = "last = [0]\ndef get(i):\n    last[0] = i\n    time.sleep(0.01)\n    return last[0]"
    output = compare("DataLoader(Data(get), 8)", more=unsafe)
    assert "other samples than one thread" in output and "slabloader run --concurrency" not in output
