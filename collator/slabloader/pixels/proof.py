"""What the self-checks share. They touch no global generator, and run once in a process.

A check cannot find a new rule that holds only for sizes it does not try. Pillow 12 gained one for images over
100 times as tall as they are wide. So a release that is newer than the tested ones is not trusted at all.
To admit one, raise its number here and run tests/pixels with it.
"""

import functools
import random
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from slabloader.errors import is_from_a_handler
from slabloader.system.native import NATIVE

TESTED = {"Pillow": ((10, 0), (13, 0)), "torch": ((2, 6), (2, 14))}  # the first and the last release

_Result = TypeVar("_Result")


class Unproven(Exception):
    """A kernel is not known to equal the installed library. The message is the reason, for the report."""


def once(prove: Callable[..., _Result]) -> Callable[..., _Result | str]:
    """Remembers what a self-check returns, or the reason why it has failed."""

    @functools.cache
    def outcome(*arguments: Any) -> _Result | str:
        if not NATIVE:
            return "the image engine needs Linux"
        try:
            return prove(*arguments)
        except Unproven as reason:
            return str(reason)
        except Exception as error:  # Stock code may still work, and otherwise raises this itself.
            if is_from_a_handler(error):
                raise
            return f"its self-check raised {error!r}"

    return outcome


def require_tested(library: str, version: str) -> None:
    first, last = TESTED[library]
    if not first <= release_of(version) <= last:
        tested = " to ".join(".".join(map(str, release)) for release in (first, last))
        raise Unproven(f"{library} {version} is not among the tested releases, {tested}")


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def pillow() -> Any:
    """PIL.Image, of a tested release."""
    try:
        from PIL import Image
    except ImportError:
        raise Unproven("Pillow is not installed") from None
    require_tested("Pillow", Image.__version__)
    return Image


def noise(height: int, width: int, channels: int) -> NDArray[np.uint8]:
    values = bytearray(random.Random(0).randbytes(height * width * channels))
    return np.frombuffer(values, np.uint8).reshape(height, width, channels)
