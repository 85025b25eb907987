from mmap import mmap

def sealable_memfd(name: bytes) -> int: ...

class Descriptor:
    """Closes a file descriptor when dropped. A finalizer in Python would swallow a Ctrl-C."""

    number: int
    def __init__(self, number: int) -> None: ...

class Words:
    """Memory as unsigned 64-bit words. Every access is atomic and sequentially consistent."""

    def __init__(self, memory: mmap) -> None: ...
    def __getitem__(self, at: int) -> int: ...
    def __setitem__(self, at: int, value: int) -> None: ...
    def add(self, at: int, amount: int) -> None: ...
    def replace(self, at: int, expected: int, value: int) -> bool:
        """Stores `value` only if the word holds `expected`, and says whether it did."""

class Watch:
    """Tells whether some dicts and lists still hold the very objects that they held.

    Of one with more than `most_items`, only the length counts. No Python code runs, so it can be asked often.
    """

    def __init__(self, containers: list[object], most_items: int) -> None: ...
    def has_changed(self) -> bool: ...
    def accept(self) -> None:
        """Takes what they hold now as unchanged."""
