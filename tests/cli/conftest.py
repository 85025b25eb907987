import dataclasses
import gzip
import struct

import numpy as np
import pytest

from slabloader.cli import main
from tests.supervisor.conftest import programs as programs
from tests.supervisor.conftest import quick_imports as quick_imports
from tests.supervisor.programs import REPOSITORY

QUICK = (REPOSITORY / "tests/quick_imports/sitecustomize.py").read_text()  # for a file that shadows that one


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def quickly(quick_imports):
    pass


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `slabloader ...` in this process."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as error:
            code = error.code
        return Result(code, *capsys.readouterr())

    return run


IMAGES = np.random.default_rng(0).integers(256, size=(12, 5, 4), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8)


def idx_bytes(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def write_set(folder, name="train-{}-idx{}-ubyte.gz", pack=gzip.compress, count=12):
    paths = folder / name.format("images", 3), folder / name.format("labels", 1)
    for path, array in zip(paths, (IMAGES, LABELS), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx_bytes(array[:count])))
    return paths
