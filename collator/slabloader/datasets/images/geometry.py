"""Which part of an image a row shows. The rules are those of torchvision's transforms of the same names."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Size = tuple[int, int]  # height, width

# What each of a sample's uniform numbers decides. A resized crop has two more for each attempt.
FLIP, _TOP, _LEFT, _FIRST_ATTEMPT = range(4)
_ATTEMPTS = 10


class Geometry(NamedTuple):
    crop: str | None
    size: Size | None
    resize: int | Size | None
    padding: tuple[int, int, int, int]  # left, top, right, bottom
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: float
    interpolation: str = "bilinear"

    @property
    def is_random(self) -> bool:
        return self.crop in ("random", "random_resized") or 0 < self.flip < 1

    @property
    def numbers(self) -> int:
        """How many uniform numbers a sample needs."""
        return _FIRST_ATTEMPT + (2 * _ATTEMPTS if self.crop == "random_resized" else 0)

    def after_resize(self, height: int, width: int) -> Size:
        if not isinstance(self.resize, int):
            return self.resize or (height, width)
        longer = int(self.resize * max(height, width) / min(height, width))
        return (longer, self.resize) if width <= height else (self.resize, longer)

    def known_after_resize(self, size: Size | None) -> Size | None:
        """The same for a source, whose size is None if each of its images has its own."""
        if size is not None:
            return self.after_resize(*size)
        return self.resize if isinstance(self.resize, tuple) else None

    def misfit(self, height: int, width: int) -> str | None:
        """Why an image of this size, after `resize`, cannot be cropped."""
        if self.crop != "random" or min(self._room(height, width)) >= 0:
            return None
        return (
            f"has height and width {height, width}, too small for a random crop of {self.size}. "
            "Give more padding, a smaller size, or a resize that is large enough."
        )

    def corner(self, height: int, width: int, numbers: Any) -> tuple[Any, Any]:
        """Of the window, in an image that is not resized further. Each of `numbers` may be an array."""
        if self.size is None:
            return 0, 0
        if self.crop == "center":
            return _centered(height - self.size[0]), _centered(width - self.size[1])
        down, across = self._room(height, width)
        left, top, _, _ = self.padding
        return numbers[_TOP] * (down + 1) // 1 - top, numbers[_LEFT] * (across + 1) // 1 - left

    def box(self, height: int, width: int, numbers: Sequence[float]) -> tuple[int, int, int, int]:
        """The top, left, height and width of a random resized crop."""
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        for at in range(_FIRST_ATTEMPT, self.numbers, 2):
            area = height * width * (smallest + (largest - smallest) * numbers[at])
            ratio = narrowest * (widest / narrowest) ** numbers[at + 1]
            tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < tall <= height and 0 < wide <= width:
                top, left = numbers[_TOP] * (height - tall + 1), numbers[_LEFT] * (width - wide + 1)
                return int(top), int(left), tall, wide
        # The largest box in the middle whose ratio is allowed.
        tall = max(1, round(width / narrowest)) if width / height < narrowest else height
        wide = max(1, round(height * widest)) if width / height > widest else width
        return (height - tall) // 2, (width - wide) // 2, tall, wide

    def _room(self, height: int, width: int) -> Size:
        assert self.size is not None
        left, top, right, bottom = self.padding
        return top + height + bottom - self.size[0], left + width + right - self.size[1]


def _centered(room: int) -> int:
    """Torchvision rounds a crop to even, but puts the odd pixel of a padding at the end."""
    return round(room / 2) if room >= 0 else -(-room // 2)
