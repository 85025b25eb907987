"""Imports run one way, and the public names are exactly these."""

import collections
import fcntl
import graphlib
import importlib.metadata
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import slabloader
import slabwatch
from slabloader.loader import hooks

ROOT = Path(__file__).parents[1]
# A module imports from its own floor and the earlier ones.
FLOORS = [
    *[
        "errors",
        "messages",
        "moved",
        "trace_file",
        "torch_internals",
        "system",
        "introspect",
        "slabs",
        "collate",
    ],
    *["pixels", "datasets", "known", "collate.recipe", "collate.collator"],
    *["loader.config", "loader.report", "loader.sampling"],
    *["loader.checks", "loader.progress"],
    *["loader.fetch", "loader.state", "loader.execution", "loader.runtime", "loader.hooks"],
    *["loader.batch_tensors", "loader.pin_thread", "loader.destination", "loader.device"],
    *["loader.iterator", "loader.torch_names"],
    *["loader.dataloader", "integrations", "huggingface", "public", "", "cli", "__main__"],
]
# At any indentation, so also in type hints and functions.
IMPORT = re.compile(r"^\s*(?:from ([\w.]+) c?import (\([^)]*\)|.*)|c?import ([\w.]+))", re.MULTILINE)


def imports_of(package, root):
    """The modules that each of the package's imports, compiled ones included."""
    texts = collections.defaultdict(str)
    for folder in (ROOT / root, ROOT / "csrc/bridges"):
        for path in (folder / package).rglob("*"):
            if path.suffix in (".py", ".pyi", ".pyx", ".pxd"):
                name = ".".join(path.relative_to(folder).with_suffix("").parts)
                texts[name.removesuffix(".__init__")] += path.read_text()
    return {
        name: {
            f"{module}.{item}" if f"{module}.{item}" in texts else module or plain
            for module, items, plain in IMPORT.findall(text)
            for item in re.findall(r"(?:^|[(,])\s*(\w+)", items) or [""]
        }
        - {name}
        for name, text in texts.items()
    }


def floor(module):
    return FLOORS.index(max((name for name in FLOORS if is_in(module, name)), key=len))


def is_in(module, name):
    return f"{module}.".startswith(f"slabloader.{name}.") if name else module == "slabloader"


@pytest.fixture(scope="module")
def imports():
    """Without the loader's own `__init__`, which is on no floor and imports nothing."""
    found = imports_of("slabloader", "collator")
    assert found.pop("slabloader.loader") == set()
    return found


def test_slabloaders_imports_run_one_way(imports):
    pairs = [(user, used) for user in imports for used in imports[user] if used.startswith("slabloader")]
    assert len(pairs) > 200
    assert [(user, used) for user, used in pairs if floor(used) > floor(user)] == []


@pytest.mark.parametrize(("package", "root"), [("slabloader", "collator"), ("slabwatch", "supervisor")])
def test_no_modules_import_each_other(package, root):
    graph = imports_of(package, root)
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


def test_frameworks_and_commands_reach_the_loader_through_hooks_alone(imports):
    used = {
        each
        for user in imports
        if is_in(user, "integrations") or is_in(user, "cli")
        for each in imports[user]
    }
    assert {each for each in used if is_in(each, "loader")} == {
        "slabloader.loader.hooks",
        "slabloader.loader.dataloader",
    }


def test_hooks_hand_out_no_runtime_and_integrations_reach_for_none():
    inner = re.compile(r"\b(Runtime|_?runtime_of|_runtime|_own_runtime|Epoch|Executor|_executor)\b")
    package = ROOT / "collator/slabloader"
    sources = [*package.glob("integrations/*.py"), *package.glob("cli/*.py")]
    assert [path.name for path in sources if inner.search(path.read_text())] == []
    public = {name: value for name, value in vars(hooks).items() if not name.startswith("_")}
    assert [name for name, value in public.items() if inner.search(getattr(value, "__name__", name))] == []
    own = [value for value in public.values() if getattr(value, "__module__", None) == hooks.__name__]
    parts = [*own, *(part for kind in own if inspect.isclass(kind) for part in vars(kind).values())]
    signatures = [str(inspect.signature(part)) for part in parts if inspect.isfunction(part)]
    assert len(signatures) > 10 and [each for each in signatures if inner.search(each)] == []
    assert [each for each in signatures if each.endswith("-> Any")] == []


def test_only_these_ask_for_the_name_of_the_seeding():
    """Two choose its parts, one compares it with a state's, and two go by it for memory and advice."""
    sources = (ROOT / "collator/slabloader/loader").rglob("*.py")
    asking = {path.stem for path in sources if "config.seeding" in path.read_text()}
    assert asking == {"runtime", "seeding", "load", "memory_limits", "stats"}


def test_slabwatch_imports_nothing_heavy():
    imported = {
        each.split(".")[0] for used in imports_of("slabwatch", "supervisor").values() for each in used
    }
    assert "os" in imported
    assert not imported & {"torch", "numpy", "slabloader"}


def test_importing_slabloader_imports_no_framework_and_draws_no_random_number():
    program = (
        "import sys, torch; before = torch.get_rng_state(); known = set(sys.modules); import slabloader; "
        "assert torch.equal(before, torch.get_rng_state()); "
        "print(*{'accelerate', 'transformers', 'datasets', 'lightning', 'rich', 'cuda'}"
        " & set(sys.modules) - known)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            slabloader,
            "ArrayDataset CollateError Collator Convert DataLoader Images Pad SharedCache SharedList "
            "WorkerError install report rng uninstall",
        ),
        (slabwatch, "exit_for_restart heartbeat no_heartbeat progress restart_count should_stop"),
    ],
)
def test_export_lists(module, names):
    assert module.__all__ == names.split()
    assert all(hasattr(module, name) for name in module.__all__)


def test_the_version_is_the_installed_one():
    assert slabloader.__version__ == importlib.metadata.version("slabloader")


def test_it_needs_none_of_the_names_that_condas_pythons_lack(monkeypatch):
    for module, name in [
        (os, "memfd_create"),
        (os, "MFD_CLOEXEC"),
        (os, "pidfd_open"),
        (fcntl, "F_ADD_SEALS"),
    ]:
        monkeypatch.delattr(module, name, raising=False)
    dataset = slabloader.SharedCache(slabloader.SharedList([1, 2]))
    assert list(slabloader.DataLoader(dataset, None, num_workers=1)) == [1, 2]
