"""Images: the face that users see."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray

from slabloader.datasets.arrays.pickling import pack_column, unpack_column
from slabloader.datasets.backend import can_pass_descriptors
from slabloader.datasets.cache.sizes import cache_size
from slabloader.datasets.draws import Keys, draw_keys
from slabloader.datasets.images import arguments
from slabloader.datasets.images.decode import Reading
from slabloader.datasets.images.geometry import Geometry
from slabloader.datasets.images.rendering import Rendering
from slabloader.datasets.images.sources import EncodedFiles, PixelArray
from slabloader.datasets.images.values import Values
from slabloader.datasets.indices import in_range, position_of
from slabloader.errors import Refusal


class Images:
    """A column of an ArrayDataset whose rows are images: resized, cropped, flipped and normalised, in order.

    Args:
        source: A uint8 array or tensor, `[N, H, W, C]` or `[N, H, W]`. Or a sequence of paths or of encoded
            bytes, which become RGB and need the `images` extra.
        size: The size of the crop, as one length or `(height, width)`.
        crop: `"center"`, `"random"` or `"random_resized"`, as torchvision's transforms of those names.
        resize: Scales the shorter side to this length first. A pair is the exact height and width.
        padding: Around the image before a `"random"` crop: one number, two or four, as in torchvision.
        scale: The range of a `"random_resized"` crop's share of the area.
        ratio: The range of its width over its height.
        flip: The chance of a horizontal flip.
        dtype: A float type, for values from 0 to 1, or an integer type, for values from 0 to 255. Floats of
            16 bits are rounded last.
        mean: Subtracted from the floats: one number, or one for each channel. One above 1 is refused.
        std: Divides them.
        cache: True or a size. Keeps the pixels of files as they are after `resize`, once for each machine.
        follows: Another `Images` column, whose resize, crop and flip this one takes, as a mask does. A row
            of another size than its leader's is a bad sample. False: this one draws by itself.
        interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`. With `"nearest"` and an integer `dtype`, a
            grey or palette file keeps its labels, in one channel, and an array may hold any integers.
        fill: The value of the padding, such as 255 for a mask: one number, or one for each channel. It is
            from 0 to 255, as a pixel is before it is divided. A label may be any value of `dtype`.
        exif: True turns a photo upright. False reads it as `ImageFolder` does.

    `images[i]` is a tensor, channel first, with a new crop at each read. Crops follow torch's global
    generator, so under one seed torch's loader gives the same batches. They have torchvision's distribution,
    but are not its very crops. The pixels of a crop or a resize equal Pillow's bit for bit, as in
    `ImageFolder`, so transparency is dropped. Where Pillow is not installed, torch resizes arrays, which can
    differ by a few levels of 255.

    A 16-bit grey file is scaled by its range, and floats keep its full depth. Of 16-bit colour, Pillow reads
    the upper 8 bits. A file of floats, or of signed or 32-bit shades, has no range and is a bad sample.

    `ArrayDataset(images, images)` gives two views of each image. Two different columns that both draw are
    refused, unless one has `follows`. In a dataset of your own, read `images[i]` and then `masks[i]`.

    A missing, empty, truncated or unknown file is a bad sample that names its path. Pillow's
    `LOAD_TRUNCATED_IMAGES` is honoured. An image of over twice `PIL.Image.MAX_IMAGE_PIXELS`, which is
    178,956,970 pixels, is refused on its header.

    The cache follows SharedCache's rules for memory, and changes no batch. All of a user's processes that
    list the same files, and read and resize them alike, share it. Each read compares the file's size, inode
    and times, so a file that has changed is decoded and cached anew.

    One process makes a whole batch, so a stuck read is noticed only after `sample_timeout` times the batch
    size. Under `concurrency`, and where files keep their own sizes, they are read sample by sample.
    """

    __module__ = "slabloader"
    # To set an argument later is an error, and is not ignored.
    __slots__ = ("__weakref__", "_cache", "_follows", "_rendering")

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
        follows: "Images | Literal[False] | None" = None,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        fill: int | Sequence[int] = 0,
        exif: bool = True,
    ) -> None:
        if not (follows is None or follows is False or isinstance(follows, Images)):
            raise TypeError(f"Images: follows must be another Images column or False, not {follows!r}.")
        if not isinstance(exif, bool | np.bool_):
            raise TypeError(f"Images: exif must be True or False, not {exif!r}.")
        is_switch = cache is None or isinstance(cache, bool | np.bool_)
        cache = bool(cache) if is_switch else cache_size(cache, "Images", "cache")
        row_dtype, resampling = arguments.checked_dtype(dtype), arguments.checked_interpolation(interpolation)
        keeps_labels = resampling == "nearest" and not row_dtype.is_floating_point
        pictures = arguments.checked_source(source, Reading(bool(exif), keeps_labels))
        given = (size, crop, resize, padding, scale, ratio, flip)
        if isinstance(follows, Images):
            follows = follows._follows if isinstance(follows._follows, Images) else follows
            geometry = arguments.followed(follows._rendering, pictures, given)
        else:
            geometry = arguments.checked_geometry(*given)
        geometry = arguments.fitted(geometry, pictures)._replace(interpolation=resampling)
        if isinstance(follows, Images) and not keeps_labels:
            arguments.check_not_labels(row_dtype, resampling)
        channels = arguments.channels_of(pictures, geometry)
        values = arguments.checked_values(channels, row_dtype, mean, std, fill, keeps_labels)
        self._assemble(pictures, geometry, values, cache, follows)

    def _assemble(
        self, source: PixelArray | EncodedFiles, geometry: Geometry, values: Values, cache: Any, follows: Any
    ) -> None:
        self._cache, self._follows = cache, follows
        if isinstance(source, EncodedFiles) and cache and source.cache is None:
            source.use_cache(geometry, None if cache is True else cache)
        leader = follows._rendering if isinstance(follows, Images) else None
        self._rendering: Rendering = Rendering(source, geometry, values, leader, follows is False)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """A subclass's attributes, and the arguments in their checked form."""
        source, values = self._rendering.source, self._rendering.values
        given = self._rendering.geometry._asdict() | {
            "source": pack_column(source.items),
            **{name: getattr(values, name) for name in ("dtype", "mean", "std", "fill")},
            "cache": self._cache,
            "follows": self._follows,
        }
        if isinstance(source, EncodedFiles):
            given |= {"exif": source.reading.exif, "joined": source.cache if can_pass_descriptors() else None}
        return getattr(self, "__dict__", None), {"arguments": given}

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        """Nothing is checked again, so a pickle opens where its files are missing."""
        if state[0]:
            vars(self).update(state[0])
        (given,) = state[1].values()  # A release that pickled its one slot gave this another name.
        geometry, dtype = Geometry(*map(given.get, Geometry._fields)), given["dtype"]
        keeps_labels = geometry.interpolation == "nearest" and not dtype.is_floating_point
        values = Values(len(given["fill"]), dtype, given["mean"], given["std"], given["fill"], keeps_labels)
        items = unpack_column(given["source"])
        source: PixelArray | EncodedFiles
        if "exif" in given:
            source = EncodedFiles(items, Reading(given["exif"], keeps_labels))
            source.cache = given.get("joined")
        else:
            source = PixelArray(items)
        self._assemble(source, geometry, values, given["cache"], given["follows"])

    def __len__(self) -> int:
        return len(self._rendering.source)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """One row, or for a slice or a sequence of indices several. Each read draws a new crop and flip."""
        try:
            position = position_of(index)
        except TypeError:
            return self._rows(index)
        position = in_range(position, len(self))
        (keys,) = self._keys([position])
        return self._rendering.row(position, keys)

    def _keys(self, positions: list[int]) -> Sequence[Keys | None]:
        rendering = self._rendering
        if not rendering.draws:
            return [None] * len(positions)
        if rendering.leader is None:
            keys = [draw_keys(1) for _ in positions]
            rendering.last_read.keys = positions, keys
            return keys
        read, taken = getattr(rendering.leader.last_read, "keys", (None, ()))
        if read != positions:
            raise Refusal(
                "Images: a column that follows another takes the crop of that one's last read, which was not "
                "of the same rows. Put both into one ArrayDataset, or read images[i] just before masks[i]."
            )
        return taken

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
            shape = self._rendering.row_shape or (3, 0, 0)
            return torch.empty((0, *shape), dtype=self._rendering.dtype, device="cpu")
        chosen = [in_range(position, len(self)) for position in positions.tolist()]
        return torch.stack(list(map(self._rendering.row, chosen, self._keys(chosen))))

    def describe(self, index: int) -> str | None:
        """The path of that row's file, if it has one."""
        return self._rendering.source.path(index)

    def stats(self) -> dict[str, int]:
        """As SharedCache's: `cached` images of `samples`, and their `bytes` of `max_bytes`."""
        found = cache.stats() if (cache := self._rendering.source.cache) else {}
        return {"samples": len(self), "cached": 0, "bytes": 0, "max_bytes": 0} | found

    def __repr__(self) -> str:
        rendering = self._rendering
        shape = rendering.row_shape or "any size"
        return f"<Images: {len(self)} of {shape}, {rendering.dtype}, crop={rendering.geometry.crop!r}>"


def rendering_of(images: Images) -> Rendering:
    return images._rendering


def key_owners(columns: Sequence[Any]) -> list[int]:
    """For each column, the position of the one that draws its key, which is its own unless it follows.

    Of a leader that comes several times, a follower takes the nearest view before it, or else the first.
    """
    owners = list(range(len(columns)))
    for at, column in enumerate(columns):
        if isinstance(column, Images) and column._rendering.leader and column._rendering.draws:
            leader = column._rendering.leader
            views = [view for view, each in enumerate(columns) if _is_drawn_by(each, leader)]
            owners[at] = max((view for view in views if view < at), default=views[0] if views else at)
    return owners


def _is_drawn_by(column: Any, rendering: Rendering) -> bool:
    return isinstance(column, Images) and column._rendering is rendering
