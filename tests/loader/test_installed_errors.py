"""Under install(), an exception has the type and the arguments that torch gives it, and only gains a note."""

import json
import subprocess

import pytest
import torch
from torch.utils.data import DataLoader

import slabloader
from slabloader.torch_internals import StockLoader


@pytest.fixture(autouse=True)
def installed():
    slabloader.install()
    yield
    slabloader.uninstall()


class WithMessage(Exception):
    message = "a class attribute, which torch looks for"

    def __init__(self, *, message):
        super().__init__(message)


class WithCode(Exception):
    def __init__(self, text, code=0):
        super().__init__(text)
        self.code = code


def fail(error):
    raise error


class Loading:
    described = 0

    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.load(index)

    def describe(self, index):
        self.described += 1


FAULTS = {
    "json": lambda index: json.loads("{"),
    "unicode": lambda index: b"\xff".decode(),
    "key": lambda index: {}["label"],
    "file": lambda index: open("/no/such/file"),  # noqa: SIM115
    "process": lambda index: fail(subprocess.CalledProcessError(1, "ffmpeg")),
    "message": lambda index: fail(WithMessage(message="gone")),
    "code": lambda index: fail(WithCode("refused", 403)),
    "no arguments": lambda index: fail(ValueError()),
    "shapes": lambda index: torch.zeros(index + 1),
    "lengths": lambda index: [0] * (index + 1),
    "keys": lambda index: {index: 0},
    "types": lambda index: [torch.zeros(1), None][index],
    "none": lambda index: None,
}


def caught(kind, dataset, workers, **options):
    iterator = iter(kind(dataset, 2, num_workers=workers, **options))
    try:
        with pytest.raises(Exception) as raised:
            next(iterator)
        return raised.value.with_traceback(None)
    finally:
        list(iterator)  # Left to the collector after an error, torch's takes five seconds to end.


@pytest.mark.parametrize("fault", FAULTS)
def test_in_the_trainer_it_is_untouched(fault):
    dataset = Loading(FAULTS[fault])
    theirs, ours = caught(StockLoader, dataset, 0), caught(DataLoader, dataset, 0)
    (note,) = vars(ours).pop("__notes__")
    assert (type(ours), ours.args, str(ours), vars(ours)) == (
        type(theirs),
        theirs.args,
        str(theirs),
        vars(theirs),
    )
    assert "sample" in note and not dataset.described


@pytest.mark.parametrize("fault", [name for name in FAULTS if name != "types"])
def test_from_a_worker_it_is_built_from_torchs_message(fault):
    dataset = Loading(FAULTS[fault])
    theirs, ours = caught(StockLoader, dataset, 1), caught(DataLoader, dataset, 1)
    (note,) = vars(ours).pop("__notes__")
    assert (type(ours), len(ours.args), vars(ours)) == (type(theirs), len(theirs.args), vars(theirs))
    assert str(ours).splitlines()[:2] == str(theirs).splitlines()[:2] and "sample" in note
    assert str(ours).splitlines()[-1] == str(theirs).splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_that_the_program_has_given_keeps_its_own_error(workers):
    error = caught(DataLoader, Loading(FAULTS["shapes"]), workers, collate_fn=slabloader.Collator())
    assert type(error) is slabloader.CollateError and "sample 1 has shape (2,)" in str(error)
