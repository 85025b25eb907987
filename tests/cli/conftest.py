import dataclasses
import gzip
import os
import struct
import sys

import numpy as np
import pytest

from slabloader.cli import main
from tests.supervisor.conftest import programs as programs


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `slabloader ...` in this process, and forgets what it imported from the test's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    before = set(sys.modules)

    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as error:
            code = error.code
        for name in set(sys.modules) - before:
            if str(vars(sys.modules[name]).get("__file__")).startswith(os.fspath(tmp_path)):
                del sys.modules[name]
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
