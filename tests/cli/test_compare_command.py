"""`slabloader compare -- COMMAND`, on real scripts."""

import os
import signal
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from slabloader.cli import compare_inside
from slabloader.integrations import registry

COMPARE = (sys.executable, "-m", "slabloader", "compare")

RANKS = """
import multiprocessing, torch
from torch.utils.data import DataLoader

class Rows:
    def __len__(self): return 24
    def __getitem__(self, index): return index + torch.rand(2)

def rank():
    first = DataLoader(Rows(), 12)
    second = DataLoader(Rows(), 4, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(1))
    try:
        list(first)
        say("evaluated", *sys.argv[1:])
        for batch in second:
            say("trained")
    finally:
        say("saved")

while True:  # as a launcher that restarts its ranks
    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(2)]
    [each.start() for each in ranks], [each.join() for each in ranks]
"""


def test_the_training_loader_is_compared_once_and_the_script_goes_no_further(programs):
    ended = programs.start(*COMPARE, "--rounds", "2", "--", *programs.python(RANKS), "--", "-x").finish(100)
    assert (ended.code, ended.err) == (0, "")
    for part in ("6 batches a round", "gives exactly your loader's batches", "What to change next"):
        assert ended.out.count(part) == 1
    assert "evaluated -- -x" in ended.out and "DataLoader of Rows at train.py:" in ended.out
    assert "trained" not in ended.out and "saved" not in ended.out


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_too(programs, signum):
    program = programs.start(*COMPARE, "--", *programs.python("in_fork(rest); say('ready'); rest()"))
    assert program.line() == "ready"
    program.signal(signum)
    assert program.finish().code == (-signum if signum == signal.SIGINT else 128 + signum)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--", "sh", "-c", "exit 3"], 2, "ended with code 3 before it iterated"),
        (["--", "no-such-program"], 127, "command not found"),
        (["--", "missing.py"], 2, "'missing.py' does not exist"),
        (["--"], 2, "nothing to run"),
        ([], 2, "nothing to run"),
        (["--rounds", "2", "a.py", "--epochs", "3"], 2, "-- COMMAND"),
        (["a.py:make", "more"], 2, "takes no arguments"),
        (["-m", "no_such_module"], 2, "ended with code 1 before it iterated"),
        (["--loader", "train", "--", "true"], 2, "expected a line"),
        (["--", "missing.py:make"], 2, "'missing.py' does not exist"),
    ],
)
def test_what_cannot_be_run_is_explained(command, words, code, message):
    result = command("compare", *words)
    assert result.code == code and message in result.err


def test_loaders_that_were_passed_over_are_listed(programs):
    script = programs.python("import torch\nlist(torch.utils.data.DataLoader([1]))")
    ended = programs.start(*COMPARE, "--loader", "other.py:1", "--", *script).finish(100)
    assert ended.code == 2 and "Choose one with --loader: train.py:" in ended.err


@pytest.fixture
def others(monkeypatch):
    """The loaders that the script has made, without those that other tests have left."""
    monkeypatch.setattr(registry, "living_loaders", lambda: made)
    return (made := [])


def is_taken(loader, line, tmp_path):
    (path := tmp_path / f"{id(loader)}.py").write_text(line)
    return compare_inside.is_for_training(loader, registry.Record("DataLoader", f"{path}:1", "range"))


@pytest.mark.parametrize(
    ("line", "settings", "expected"),
    [
        ("loader = DataLoader(rows)", {}, True),
        ("val_loader = DataLoader(rows)", {}, False),
        ("testloader = DataLoader(rows)", {"shuffle": True}, False),
        ("loader = DataLoader(MNIST(train=False))", {}, False),
        ("loader = DataLoader(latest_values)  # as in a test", {}, True),
        ("loader = DataLoader(rows, shuffle=not args.eval)", {"shuffle": True}, True),
        ("train, val = map(make, parts)", {"shuffle": True}, True),
    ],
)
def test_the_line_that_makes_a_loader_tells_its_use(line, settings, expected, tmp_path, others):
    assert is_taken(DataLoader(range(4), **settings), line, tmp_path) == expected


def test_or_else_its_sampler_and_the_grad_mode_do(tmp_path, others):
    plain = DataLoader(range(4))
    with torch.no_grad():
        assert not is_taken(plain, "make()", tmp_path)
    shuffled = DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0))
    others.append(shuffled)
    assert [is_taken(each, "make()", tmp_path) for each in (plain, shuffled)] == [False, True]


@pytest.mark.parametrize(
    ("line", "shuffled_line", "expected"),
    [
        ("mean = DataLoader(train_set)", "loader = DataLoader(train_set)", False),
        ("train_loader = DataLoader(rows)", "other = DataLoader(rows)", True),
        ("loader = DataLoader(train_stream)", "val_loader = DataLoader(rows)", True),
    ],
)
def test_one_that_shuffles_is_waited_for(line, shuffled_line, expected, tmp_path, others):
    others.append(shuffled := DataLoader(range(4), shuffle=True))
    (path := tmp_path / "shuffled.py").write_text(shuffled_line)
    registry.record_of(shuffled).source = f"{path}:1"
    assert is_taken(DataLoader(range(4)), line, tmp_path) == expected


HARMFUL = """
import subprocess, tempfile, torch
staging = tempfile.TemporaryDirectory()
orphan = subprocess.run("sleep 100 > /dev/null 2>&1 & echo $!", shell=True, capture_output=True, text=True)
say(staging.name, orphan.stdout.strip())
weight = torch.ones(1, requires_grad=True)
val_loader = torch.utils.data.DataLoader(range(8), 4)
for batch in val_loader:
    {step}
    say("trained")
"""


@pytest.mark.parametrize(
    "step",
    ["(weight * batch).sum().backward()", "torch.optim.SGD([weight]).step()", "torch.save(weight, 'a.pt')"],
)
def test_a_loader_that_was_passed_over_is_taken_before_it_trains_and_nothing_is_left(programs, step):
    script = programs.python(HARMFUL.format(step=step))
    ended = programs.start(*COMPARE, "--rounds", "1", "--", *script).finish(100)
    assert (
        (ended.code, ended.err) == (0, "") and "trained" not in ended.out and "2 batches a round" in ended.out
    )
    folder, orphan = ended.out.split()[:2]
    assert not os.path.exists(folder) and not os.path.exists(f"/proc/{orphan}")
