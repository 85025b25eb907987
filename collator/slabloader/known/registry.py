"""The classes of other libraries that we know, by their names, so that none of those has to be imported."""

import re
import sys
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from slabloader.known.plan import Declined

_Entry = TypeVar("_Entry", bound=Callable[..., Any])


class Library(NamedTuple):
    """A self-check cannot reach every rare branch, so only versions whose source has been read are known."""

    name: str
    oldest: tuple[int, ...]
    newest: tuple[int, ...]

    @property
    def versions(self) -> str:
        return " to ".join(".".join(map(str, each)) for each in (self.oldest, self.newest))

    def require_known_version(self) -> None:
        version = str(getattr(sys.modules[self.name], "__version__", None))
        release = tuple(map(int, re.findall(r"\d+", version)[: len(self.newest)]))
        if not self.oldest <= release <= self.newest:
            raise Declined(f"{self.name} is {version}, and this slabloader knows {self.versions}")


class Registry(Generic[_Entry]):
    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[Library, str, _Entry]]] = {}

    def add(self, library: Library, module: str, *names: str) -> Callable[[_Entry], _Entry]:
        """A decorator. `module` is the public one, below the library's own name."""

        def add(entry: _Entry) -> _Entry:
            for name in names:
                self._entries.setdefault(name, []).append((library, f"{library.name}.{module}", entry))
            return entry

        return add

    def names(self) -> list[tuple[Library, str]]:
        return [(library, name) for name, entries in self._entries.items() for library, _, _ in entries]

    def find(self, kind: Any) -> tuple[Library, _Entry] | None:
        """For this very class or function, and not for a subclass or a namesake."""
        for library, module, entry in self._entries.get(kind.__name__, ()):
            names = getattr(sys.modules.get(module), "__dict__", {})
            if names.get(kind.__name__) is kind and kind.__module__.partition(".")[0] == library.name:
                return library, entry
        return None


# Each takes a dataset and a Guard, and returns its Source.
DATASETS: Registry[Callable[[Any, Any], Any]] = Registry()
# Each takes a step and a Draft, and adds to that what the step does.
STEPS: Registry[Callable[[Any, Any], None]] = Registry()
# Each takes a dataset, its known base and the Needs, and returns its Plan.
TABLES: Registry[Callable[[Any, type, Any], Any]] = Registry()
# Each takes a collate function and a Guard, and returns its Collation.
COLLATORS: Registry[Callable[[Any, Any], Any]] = Registry()
