"""Images: the face that users see."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray

from slabloader.datasets.cache import cache_size
from slabloader.datasets.draws import draw_keys
from slabloader.datasets.images import arguments
from slabloader.datasets.images.renderer import Renderer
from slabloader.datasets.images.sources import ArraySource, FileSource
from slabloader.datasets.indices import in_range, position_of


class Images:
    """A column of an ArrayDataset whose rows are images: resized, cropped, flipped and normalised, in order.

    Args:
        source: A uint8 array or tensor, `[N, H, W, C]` or `[N, H, W]`. Or a sequence of paths or of encoded
            bytes, which become RGB and need the `images` extra.
        size: The size of the crop, as one length or `(height, width)`.
        crop: `"center"`, `"random"` or `"random_resized"`, as torchvision's transforms of those names.
        resize: Scales the shorter side to this length first. A pair is the exact height and width.
        padding: Zeros around the image before a `"random"` crop: one number, two or four, as in torchvision.
        scale: The range of a `"random_resized"` crop's share of the area.
        ratio: The range of its width over its height.
        flip: The chance of a horizontal flip.
        dtype: A float type, for values divided by 255, or `"uint8"`. Floats of 16 bits are rounded last.
        mean: Subtracted from the floats: one number, or one for each channel.
        std: Divides them.
        cache: True or a size. Keeps the pixels of files as they are after `resize`, once for each machine.

    `images[i]` is a tensor, channel first, with a new crop at each read. Crops follow torch's global
    generator, so under one seed torch's loader gives the same batches. They have torchvision's distribution,
    but are not its very crops. Pixels equal those of `ImageFolder` bit for bit where nothing is resized, and
    EXIF orientation is ignored as it is there. Each resize is within 2 levels of 255, and within 0.3 on
    average.

    Each column draws by itself. So `ArrayDataset(images, images)` gives two views of each image, and an image
    and its mask would not stay aligned.

    A missing, empty, truncated or unknown file is a bad sample that names its path. Pillow's
    `LOAD_TRUNCATED_IMAGES` is honoured. An image of over twice `PIL.Image.MAX_IMAGE_PIXELS`, which is
    178,956,970 pixels, is refused on its header.

    The cache follows SharedCache's rules for memory, and changes no batch. All of a user's processes that
    list the same files with the same `resize` share it. Each read compares the file's size, inode and times,
    and a file that has changed is decoded at every read from then on, with one warning.

    One process makes a whole batch, so a stuck read is noticed only after `sample_timeout` times the batch
    size. Under `concurrency`, and where files keep their own sizes, they are read sample by sample.
    """

    __slots__ = ("__weakref__", "_renderer")  # to set an argument later is an error, and not ignored

    def __init__(
        self,
        source: NDArray[Any] | torch.Tensor | Iterable[Any],
        *,
        size: int | Sequence[int] | None = None,
        crop: Literal["center", "random", "random_resized"] | None = None,
        resize: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        scale: Sequence[float] = arguments.SCALE,
        ratio: Sequence[float] = arguments.RATIO,
        flip: float = 0,
        dtype: DTypeLike | torch.dtype = "float32",
        mean: ArrayLike | torch.Tensor | None = None,
        std: ArrayLike | torch.Tensor | None = None,
        cache: bool | int | str = False,
    ) -> None:
        geometry = arguments.checked_geometry(size, crop, resize, padding, scale, ratio, flip)
        is_switch = cache is None or isinstance(cache, bool | np.bool_)
        max_bytes = None if is_switch else cache_size(cache, "Images", "cache")
        pictures = arguments.checked_source(source)
        geometry = arguments.fitted(geometry, pictures)
        channels = pictures.images().shape[3] if isinstance(pictures, ArraySource) else 3
        values = arguments.checked_values(channels, dtype, mean, std)
        if isinstance(pictures, FileSource) and (cache if is_switch else max_bytes):
            pictures.use_cache(geometry, max_bytes)
        self._renderer = Renderer(pictures, geometry, values)

    def __len__(self) -> int:
        return len(self._renderer.source)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """One row, or for a slice or a sequence of indices several. Each read draws a new crop and flip."""
        try:
            position = position_of(index)
        except TypeError:
            return self._rows(index)
        position, renderer = in_range(position, len(self)), self._renderer
        return renderer.row(position, draw_keys(1) if renderer.draws else None)

    def _rows(self, index: Any) -> torch.Tensor:
        if isinstance(index, tuple):
            raise IndexError(f"Images is indexed by rows alone, not by {index!r}. Index the row it gives.")
        if isinstance(index, slice):
            positions = np.arange(*index.indices(len(self)))
        elif (positions := np.asarray(index)).dtype == bool and positions.shape == (len(self),):
            positions = np.flatnonzero(positions)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise TypeError(f"Images is indexed by an integer, a slice or a list of integers, not {index!r}.")
        if not positions.size:
            shape = self._renderer.row_shape or (3, 0, 0)
            return torch.empty((0, *shape), dtype=self._renderer.dtype, device="cpu")
        return torch.stack([self[position] for position in positions.tolist()])

    def describe(self, index: int) -> str | None:
        """The path of that row's file, if it has one."""
        return self._renderer.source.path(index)

    def stats(self) -> dict[str, int]:
        """As SharedCache's: `cached` images of `samples`, and their `bytes` of `max_bytes`."""
        source = self._renderer.source
        store = source.cache.store if isinstance(source, FileSource) and source.cache else None
        cached, used, limit = (store.count, store.used, store.limit) if store else (0, 0, 0)
        return {"samples": len(self), "cached": cached, "bytes": used, "max_bytes": limit}

    def __repr__(self) -> str:
        renderer = self._renderer
        shape = renderer.row_shape or "any size"
        return f"<Images: {len(self)} of {shape}, {renderer.dtype}, crop={renderer.geometry.crop!r}>"


def renderer_of(images: Images) -> Renderer:
    return images._renderer
