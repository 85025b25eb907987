"""Runs an ordinary training script twice, as it is and under `slabloader run`, and compares the two."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.supervisor.programs import Programs

SCRIPTS = Path(__file__).parent / "scripts"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # sums in one order
    "PYTHONHASHSEED": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # that store would listen on every interface
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
}


class Compared(NamedTuple):
    in_slabs: list[dict[str, bool]]  # for each rank and scenario, whether the batches were seen in slabs
    loaders: list[dict]  # the report


@pytest.fixture
def programs(monkeypatch, tmp_path):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    for name in ("DATA", "HF_HOME", "YOLO_CONFIG_DIR", "MPLCONFIGDIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("RANK", raising=False)
    yield (started := Programs(tmp_path))
    started.end_all()


@pytest.fixture
def compare(programs, monkeypatch, tmp_path):
    def traces_of(name, allowed, *command):
        (folder := tmp_path / name).mkdir()
        monkeypatch.setenv("TRACE", str(folder))
        ended = programs.start(*command, cwd=folder).finish(timeout=280)
        assert ended.code == 0, ended.out[-3000:] + ended.err[-6000:]
        traces = [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9].json"))]
        for trace in traces:
            assert trace["network"] == []
            assert [text for text in trace["warnings"] if not any(part in text for part in allowed)] == []
        return [trace["scenarios"] for trace in traces]

    def compare(script, *arguments, launcher=(), warnings=()):
        """Any warning that is logged must hold one of `warnings`."""
        command, report = (sys.executable, *launcher, SCRIPTS / script, *arguments), tmp_path / "report.jsonl"
        stock = traces_of("stock", (), *command)
        ours = traces_of(
            "ours", warnings, sys.executable, "-m", "slabloader", "run", "--report", report, "--", *command
        )
        for expected, found in zip(stock, ours, strict=True):
            assert list(found) == list(expected)
            for name, theirs in expected.items():
                assert theirs["batches"] and "weights" in theirs["results"] and not theirs["in_slabs"], name
                assert found[name]["batches"] == theirs["batches"], name
                assert found[name]["results"] == theirs["results"], name
        return Compared(
            [{name: seen["in_slabs"] > 0 for name, seen in rank.items()} for rank in ours],
            [json.loads(line) for line in report.read_text().splitlines()],
        )

    return compare
