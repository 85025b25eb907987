"""The frameworks are imported by fixtures, so a run that does not use them does not wait for them."""

import gc
import importlib

import pytest

from tests.supervisor.conftest import programs as programs
from tests.supervisor.conftest import quick_imports as quick_imports

# Each is about the frameworks' own code, or their advice for a real training run.
THIRD_PARTY_WARNINGS = [
    "ignore:.*does not have many workers",
    "ignore:The `srun` command is available",
    "ignore:.*LeafSpec.* is deprecated",
]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith("tests/frameworks/"):
            for rule in THIRD_PARTY_WARNINGS:
                item.add_marker(pytest.mark.filterwarnings(rule))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, quick_imports):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("RANK", raising=False)


def _import(name):
    gc.disable()  # Collections would take a third of the import's time.
    try:
        module = importlib.import_module(name)
    finally:
        gc.enable()
    gc.freeze()  # keeps collections quick, here and in the forks
    return module


@pytest.fixture(scope="session")
def lit():
    return _import("tests.frameworks.lightning_runs")


@pytest.fixture(scope="session")
def hf():
    return _import("tests.frameworks.huggingface_runs")


@pytest.fixture(scope="session")
def datasets():
    return _import("datasets")


@pytest.fixture(scope="session")
def transformers(hf):
    return _import("transformers")
