"""The command that `compare FILE.py:FUNCTION` runs. Its arguments are the file, the name and the settings."""

import json
import operator
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from slabloader.cli import compare_inside
from slabloader.cli.errors import BadInput
from slabloader.integrations.install import install


def loader_of(path: Path, name: str) -> DataLoader[Any]:
    try:
        module = _import(path)
    except SystemExit as error:
        raise BadInput(
            f"importing {path} called exit({error.code!r}). Put what a script does, such as parsing its "
            'arguments, under `if __name__ == "__main__":`.'
        ) from None
    if not hasattr(module, name.partition(".")[0]):
        raise BadInput(f"{path} has no {name}.")
    if not callable(function := operator.attrgetter(name)(module)):
        raise BadInput(f"{name} is a {type(function).__name__}. Give a function that returns a loader.")
    if not isinstance(loader := function(), DataLoader):
        raise BadInput(f"{name}() must return one DataLoader, but returned {type(loader).__name__}.")
    return loader


def _import(path: Path) -> types.ModuleType:
    """The module keeps the name that an import would give it, by which pickle finds its classes."""
    root, name = path.absolute().parent, path.stem.replace(".", "_")
    sys.path[:0], sys.argv = [str(root), os.getcwd()], [str(path)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, name = root.parent, f"{root.name}.{name}"
    sys.path.insert(0, str(root))
    module = types.ModuleType(name + "_" * (name in sys.modules))
    vars(module).update(runpy.run_path(str(path.absolute()), run_name=module.__name__))
    sys.modules[module.__name__] = module
    return module


def main(file: str, name: str, text: str) -> None:
    settings = json.loads(text)
    install()
    with compare_inside.reporting_errors(settings, f"{file}:{name}"):
        loader = loader_of(Path(file), name)
        compare_inside.compare_at_iter(settings, lambda loader, record: True)
        vars(loader)["_iterator"] = None  # Persistent workers that the function has started would be used.
        next(iter(loader), None)  # A subclass's __iter__ may be a generator.
        raise BadInput(
            f"{type(loader).__name__} uses no iterator of torch's, so there is nothing to compare."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
