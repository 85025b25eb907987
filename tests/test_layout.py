"""Imports run one way, and the public names are exactly these."""

import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import slabloader
import slabwatch

ROOT = Path(__file__).parents[1]
LAYERS = [
    "slabs",
    "collate",
    "datasets",
    "loader",
    "huggingface",
    "cli",
    "__main__",
]  # each may use the earlier
IMPORT = re.compile(r"^\s*(?:from ([\w.]+) c?import ([\w, ]*)|c?import ([\w.]+))", re.MULTILINE)


def sources(package, root):
    """(its first folder or module, what it imports) for each file, compiled ones included."""
    for folder in (ROOT / root / package, ROOT / "csrc/bridges" / package):
        for path in folder.rglob("*"):
            if path.suffix in (".py", ".pyx", ".pxd"):
                for module, names, plain in IMPORT.findall(path.read_text()):
                    for name in names.split(",") if module else [""]:
                        yield (
                            path.relative_to(folder).parts[0].split(".")[0],
                            f"{module or plain}.{name.strip()}",
                        )


def layer(name):
    return LAYERS.index(name) if name in LAYERS else -1


def test_slabloaders_imports_run_one_way():
    imports = list(sources("slabloader", "collator"))
    upward = [
        (part, module)
        for part, module in imports
        if module.startswith("slabloader.")
        and part != "__init__"
        and layer(module.split(".")[1]) > layer(part)
    ]
    supervising = {part for part, module in imports if re.match(r"slabwatch\.(?!units)", module)}
    assert upward == []
    assert supervising <= {"loader", "cli"}


def test_slabwatch_imports_nothing_heavy():
    imported = {module.split(".")[0] for _, module in sources("slabwatch", "supervisor")}
    assert "os" in imported
    assert not imported & {"torch", "numpy", "slabloader"}


def test_importing_slabloader_imports_no_framework_and_draws_no_random_number():
    program = (
        "import sys, torch; before = torch.get_rng_state(); import slabloader; "
        "assert torch.equal(before, torch.get_rng_state()); "
        "print(*{'accelerate', 'transformers', 'lightning', 'rich', 'cuda'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            slabloader,
            "ArrayDataset CollateError Collator Convert DataLoader Pad SharedCache SharedList WorkerError",
        ),
        (slabwatch, "heartbeat no_heartbeat restart_count"),
    ],
)
def test_export_lists(module, names):
    assert module.__all__ == names.split()
    assert all(hasattr(module, name) for name in module.__all__)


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
