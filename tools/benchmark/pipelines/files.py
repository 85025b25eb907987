"""The generated files that the pipelines read. Each set is made once, and kept for later runs."""

import contextlib
import fcntl
import functools
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path("build/benchmark-data").absolute()
CLASSES, SHARDS = 10, 8
WORDS = ["the", "a", "of", "and", "is", "was", "not", "quite", "plot", "actor", "scene", "ending", "music"]
WORDS += ["dull", "moving", "long", "clever", "camera", "unforgettable", "script"]
_PICTURES = (".jpg", ".jpeg", ".png")
_SMALLEST = 256  # pixels of a side, below which a picture is an icon

real_photos = None  # the folder of --photos


@contextlib.contextmanager
def locked(name):
    """The sides of a pipeline are built at the same time."""
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def kept(write):
    """Turns `write(folder, count, rng)` into a function of the count that returns the folder."""

    @functools.wraps(write)
    def folder_of(count):
        name = f"{write.__name__}-{count}"
        if real_photos is not None and "photo" in name:
            name += f"-{zlib.crc32(repr(pictures_in(real_photos)).encode()):08x}"
        folder, draft = FOLDER / name, FOLDER / f"{name}-unfinished"
        with locked(name):
            if not folder.exists():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                write(draft, count, np.random.default_rng(count))
                draft.rename(folder)
        return folder

    return folder_of


@functools.cache
def pictures_in(folder):
    return sorted(path for path in Path(folder).rglob("[!.]*") if path.suffix.lower() in _PICTURES)


@functools.cache
def _real_pixels():
    from PIL import Image

    pictures = [Image.open(path).convert("RGB") for path in pictures_in(real_photos)[:64]]
    return [each for each in pictures if min(each.size) >= _SMALLEST] or pictures


def save_photo(path, width, height, rng):
    """A cut of a real photograph, or patches of colour under grain, which take 60 kB at 500x375."""
    from PIL import Image

    if real_photos is None:
        patches = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        grain = rng.integers(-14, 15, (height, width, 1), np.int16)
        pixels = np.asarray(patches.resize((width, height), Image.Resampling.BICUBIC)) + grain
        picture = Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8))
    else:
        whole = _real_pixels()[rng.integers(len(_real_pixels()))]
        cut = (
            np.array([width, height]) * min(whole.width / width, whole.height / height) * rng.uniform(0.8, 1)
        )
        corner = (whole.size - cut) * rng.random(2)
        picture = whole.resize((width, height), Image.Resampling.BICUBIC, (*corner, *(corner + cut)))
    path.parent.mkdir(exist_ok=True)
    picture.save(path, quality=90)


@kept
def photos(folder, count, rng):
    """Real JPEG files are taken as they are, if there are enough for no two to be alike."""
    real = [each for each in pictures_in(real_photos) if each.suffix.lower() != ".png"] if real_photos else []
    for number in range(count):
        (path := folder / str(number % CLASSES) / f"{number}.jpg").parent.mkdir(exist_ok=True)
        if len(real) >= count:
            shutil.copyfile(real[number * len(real) // count], path)
        else:
            save_photo(path, 500, 375, rng)


def labelled_photos(count):
    return [(path, int(path.parent.name)) for path in sorted(photos(count).glob("*/*.jpg"))]


@kept
def photo_tars(folder, count, rng):
    everything, label_file = labelled_photos(count), folder / "label"
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for path, label in everything[shard::SHARDS]:
                label_file.write_text(str(label))
                archive.add(path, path.name)
                archive.add(label_file, f"{path.stem}.cls")


@kept
def boxed_photos(folder, count, rng):
    (folder / "labels").mkdir()
    for number in range(count):
        save_photo(folder / "images" / f"{number}.jpg", 640, 480, rng)
        boxes = rng.uniform([0, 0.3, 0.3, 0.1, 0.1], [3, 0.7, 0.7, 0.4, 0.4], (rng.integers(1, 8), 5))
        np.savetxt(folder / "labels" / f"{number}.txt", boxes, "%d %.4f %.4f %.4f %.4f")


@kept
def scans(folder, count, rng):
    import nibabel

    for number in range(count):
        lesion = np.zeros((96, 96, 80), np.uint8)
        lesion[tuple(slice(start, start + 20) for start in rng.integers(10, 50, 3))] = 1
        volumes = {"label": lesion, "image": rng.normal(200.0 * lesion, 80).astype(np.int16)}
        for key, volume in volumes.items():
            nibabel.Nifti1Image(volume, np.diag([1.5, 1.5, 2, 1])).to_filename(folder / f"{key}-{number}.nii")


@kept
def reviews(folder, count, rng):
    import pandas

    texts = [" ".join(rng.choice(WORDS, length)) for length in rng.integers(8, 160, count)]
    frame = pandas.DataFrame({"text": texts, "label": rng.integers(2, size=count), "row": range(count)})
    for shard in range(SHARDS):
        frame[shard::SHARDS].to_parquet(folder / f"{shard}.parquet", index=False, row_group_size=256)


@kept
def grids(folder, count, rng):
    import h5py

    with h5py.File(folder / "grids.h5", "w") as file:
        file.create_dataset("grid", data=rng.random((count, 4, 64, 64), np.float32), chunks=(1, 4, 64, 64))
        file.create_dataset("label", data=rng.integers(CLASSES, size=count))
