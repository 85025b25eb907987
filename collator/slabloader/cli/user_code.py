"""Finds the function that FILE.py:FUNCTION names, and gets a loader from it."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from slabloader.cli.errors import BadInput
from slabloader.cli.paths import existing_path, trimmed

_EXAMPLE = "as in train.py:make_loader"


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """Whatever the user's code raises is reported as theirs, with its traceback."""
    try:
        yield
    except BadInput:
        raise
    except SystemExit as error:
        raise BadInput(
            f"{what} called exit({error.code!r}). Put what a script does, such as parsing its arguments, "
            'under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        raise BadInput(f"{what} raised the {type(error).__name__} above.") from error


def loader_function(target: str) -> Callable[[], DataLoader[Any]]:
    file, colon, name = target.rpartition(":")
    name = trimmed(name).removesuffix("()")
    if not colon or not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(
            f"{target!r} names no function. Give FILE.py:FUNCTION, {_EXAMPLE}. To run it as a command, "
            f"type: slabloader compare -- {shlex.quote(target)}"
        )
    path = _source_file(file.removesuffix(":"))  # pytest's "::" is a habit
    function: Any = (module := _import(path))
    for part in name.split("."):
        if (function := getattr(function, part, None)) is None:
            own = [
                key
                for key, value in vars(module).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            raise BadInput(f"{path} has no {name}. Its functions: {', '.join(own) or 'none'}.")
    if not callable(function):
        raise BadInput(f"{name} is a {type(function).__name__}. Give a function that returns a new loader.")
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is called without arguments ({error}). Wrap it in one with none.") from None

    def make() -> DataLoader[Any]:
        with blamed(f"{name}()"):
            loader = function()
        if not isinstance(loader, DataLoader):
            raise BadInput(f"{name}() must return one DataLoader, but returned {type(loader).__name__}.")
        return loader

    return make


def _source_file(text: str) -> Path:
    dotted = trimmed(text).replace(".", os.sep) + ".py"
    path = Path(dotted) if not os.path.exists(text) and os.path.isfile(dotted) else existing_path(text, ".py")
    if path.suffix == ".ipynb":
        raise BadInput(f"{path} is a notebook. Copy the function into a .py file.")
    if not path.is_file():
        raise BadInput(f"{path} is not a file. Give FILE.py:FUNCTION, {_EXAMPLE}.")
    return path


def _import(path: Path) -> ModuleType:
    """Under a name by which spawned workers can import it too, unless another module has that name."""
    root, parts = path.absolute().parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = dict.fromkeys([str(root), os.getcwd()])
    sys.path.append(str(path.absolute().parent))  # where a script in a package finds its neighbours
    sys.argv = [str(path)]
    name = ".".join(parts)
    importable = path.suffix == ".py" and "." not in path.stem and parts[0] not in sys.modules
    with blamed(f"importing {path}"):
        if importable:
            importlib.invalidate_caches()
            return importlib.import_module(name)
        source = importlib.machinery.SourceFileLoader("_slabloader_compared", str(path.absolute()))
        spec = importlib.util.spec_from_file_location(source.name, source.path, loader=source)
        assert spec is not None
        module = sys.modules[source.name] = importlib.util.module_from_spec(spec)
        source.exec_module(module)
        return module
