"""A dataset that calls Pillow by itself sees what it sees under torch's loader, whatever it does."""

import copy
import inspect
import io
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat, JpegImagePlugin
from torchdata.stateful_dataloader import StatefulDataLoader

import slabloader
from slabloader.pixels.deferred import Picture


def pillows_code():
    members = [dict(vars(owner)) for owner in (Image.Image, JpegImagePlugin.JpegImageFile)]
    return members, [
        (each.__code__, each.__kwdefaults__, dict(vars(each))) for each in (Image.blend, Image.Image.crop)
    ]


STOCK = pillows_code()


def encoded(rng, **options):
    coarse = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (20, 20, 3), np.uint8)
    image, file = Image.fromarray(coarse).resize((rng.randint(96, 120), rng.randint(96, 120))), io.BytesIO()
    image.convert(options.pop("mode", "RGB")).save(file, options.pop("format", "JPEG"), **options)
    return file.getvalue()


def random_file(rng):
    (exif := Image.Exif())[0x112] = rng.randint(1, 8)
    kinds = [{"subsampling": rng.randrange(3)}] * 5 + [{"mode": "L"}, {"exif": exif}, {"progressive": True}]
    data = bytearray(encoded(rng, **rng.choice([*kinds, {"mode": "CMYK"}, {"format": "PNG"}])))
    data += bytes(70_000) + b"\xff\xd9" if rng.random() < 0.03 else b""
    if (luck := rng.random()) < 0.15:
        data[rng.randrange(len(data) if luck < 0.07 else 620)] = rng.randrange(256)
    return bytes(data[: rng.randrange(len(data))] if luck > 0.96 else data)


def box(rng, image):
    left, right = sorted(rng.sample(range(image.width + 1), 2))
    top, bottom = sorted(rng.sample(range(image.height + 1), 2))
    return (
        left - 3 * (rng.random() < 0.1),
        top + 0.4 * (rng.random() < 0.1) if rng.random() < 0.2 else top,
        right,
        bottom,
    )


def size(rng):
    return rng.randint(1, 80), rng.randint(1, 80)


def shifted_hue(rng, image):
    hue, *rest = image.convert("HSV").split()
    hue = Image.fromarray(np.array(hue) + np.uint8(rng.randrange(256)))
    return Image.merge("HSV", (hue, *rest)).convert("RGB")


def loaded(rng, image):
    image.load()
    return image


def with_pixel(rng, image):
    image.load()[0, 0] = 7
    return image


ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness
# Each takes a generator and an image. One that returns no image has looked at it, or changed it in place.
ACTIONS = [
    *[lambda r, i: i.convert(r.choice(["RGB", "RGB", "L", None]))] * 2,
    *[lambda r, i: i.crop(box(r, i))] * 3,
    *[lambda r, i: i.resize(size(r), r.choice([2, 3, None, 2, 3, 0, 1]))] * 3,
    *[lambda r, i: i.transpose(r.choice([0, 0, 1, 1, 2]))] * 3,
    *[lambda r, i: r.choice(ENHANCERS)(i).enhance(r.uniform(0, 2))] * 2,
    lambda r, i: i.rotate(
        r.uniform(-40, 40),
        r.choice([0, 2, 3]),
        r.random() < 0.3,
        fillcolor=r.choice([None, 9, (1, 2, 3), "red"]),
    ),
    lambda r, i: i.filter(
        r.choice([ImageFilter.GaussianBlur(r.uniform(0, 3)), ImageFilter.SMOOTH, ImageFilter.BLUR])
    ),
    lambda r, i: r.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert, ImageOps.solarize])(i),
    lambda r, i: ImageOps.exif_transpose(i, in_place=r.random() < 0.5),
    lambda r, i: r.choice(
        [copy.copy, copy.deepcopy, Image.Image.copy, lambda it: pickle.loads(pickle.dumps(it))]
    )(i),
    lambda r, i: r.choice(i.split()),
    lambda r, i: i.convert(r.choice(["RGBA", "P", "F", "HSV"])),
    lambda r, i: i.point(r.choice([lambda v: v // 2, [300] * 768, [torch.tensor(1)] * 768, [1.5] * 256])),
    lambda r, i: ImageChops.add(i, i),
    shifted_hue,
    loaded,
    with_pixel,
    lambda r, i: ImageDraw.Draw(i).line((0, 0, 30, 20), fill=200),
    lambda r, i: i.paste(0, (0, 0, 5, 5)),
    lambda r, i: i.putalpha(9),
    lambda r, i: i.thumbnail((30, 30)),
    lambda r, i: i.draft("L", (20, 20)),
    lambda r, i: i.info.update(transparency=(1, 2, 3)),
    lambda r, i: i.close() if r.random() < 0.3 else i.__exit__(),
    lambda r, i: (i.getpixel((0, 0)), i.getbbox(), i.getextrema(), i.im.size),
    lambda r, i: (i.histogram(), ImageStat.Stat(i).mean, i == i.copy()),
    lambda r, i: (np.asarray(i).flags.writeable, np.asarray(i).shape, np.array(i, np.uint8).tobytes()),
    lambda r, i: (type(i), i.format, bool(i.readonly), sorted(vars(i)), getattr(i, "fp", None) is None),
]


def seen(value):
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, attempt(value.tobytes)
    return value


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error).partition(" <")[0]


class Programs:
    """Each sample opens a file, and does whatever it draws to any of the images that it has by then."""

    def __len__(self):
        return 1500

    def __getitem__(self, seed):
        file = io.BytesIO(random_file(rng := random.Random(seed)))
        if not isinstance(first := attempt(Image.open, file), Image.Image):
            return first
        images, log = [first], []
        for _ in range(rng.randint(1, 8)):
            result = attempt(rng.choice(ACTIONS), rng, rng.choice([images[-1]] * 3 + images))
            (images if isinstance(result, Image.Image) else log).append(result)
        position = attempt(file.tell) if first.fp is None else None
        return (
            log,
            position,
            [seen(image) for image in rng.sample(images, len(images))] if seed % 3 else images,
        )


def steps_of(loader):
    return {step["name"]: step["reason"] for step in loader.stats()["fast_samples"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fast", [True, "verify"])
def test_random_programs(fast):
    dataset, count = Programs(), 1500 if fast is True else 200
    loader = slabloader.DataLoader(dataset, 10, sampler=range(count), collate_fn=list, fast_samples=fast)
    for seed, ours in enumerate(sample for batch in loader for sample in batch):
        theirs = dataset[seed]
        if type(ours[-1]) is list:
            assert not any(type(getattr(each, "_im", None)) is Picture for each in ours[-1])
            ours, theirs = ((*each[:-1], list(map(seen, each[-1]))) for each in (ours, theirs))
        is_same = ours == theirs
        assert is_same, seed
    found = steps_of(loader)
    assert [found[name] for name in ("JPEG decoding", "Image.resize", "Image.blend", "Image.filter")] == [
        None
    ] * 4


class Doing:
    def __init__(self, action, count=4):
        self.action, self.files = action, [encoded(random.Random(at)) for at in range(count)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.action(Image.open(io.BytesIO(self.files[index])).convert("RGB"))


def is_deferred(image):
    return type(image._im) is Picture


def all_of(loader):
    return [sample for batch in loader for sample in batch]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"concurrency": 3}, {"num_workers": 1, "multiprocessing_context": "forkserver"}],
)
def test_wherever_the_loader_loads_and_nowhere_else(options):
    dataset = Doing(is_deferred)
    with slabloader.DataLoader(dataset, 2, collate_fn=list, **options) as loader:
        assert all_of(loader) == [True] * 4 and steps_of(loader)["JPEG decoding"] is None
    assert not dataset[0]
    assert pillows_code() == STOCK
    assert all_of(slabloader.DataLoader(dataset, 2, collate_fn=list, fast_samples=False)) == [False] * 4


def test_a_stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            kept = [Image.open(io.BytesIO(file)).convert("RGB") for file in Doing(None).files]
            yield from ((is_deferred(image), image.tobytes()) for image in kept)

    ours, theirs = all_of(slabloader.DataLoader(Stream(), 2, collate_fn=list)), list(Stream())
    assert [each[1] for each in ours] == [each[1] for each in theirs]
    assert [each[0] for each in ours] == [True, True, False, False]  # What a batch leaves has its pixels.


def test_another_thread_gets_stock_code_and_can_use_our_images():
    def in_a_thread(image):
        found = []
        thread = threading.Thread(target=lambda: found.extend([Doing(is_deferred)[0], seen(image.rotate(9))]))
        thread.start()
        thread.join()
        return found

    dataset = Doing(in_a_thread)
    assert all_of(slabloader.DataLoader(dataset, 2, collate_fn=list)) == [dataset[at] for at in range(4)]


def test_a_loader_inside_a_dataset_leaves_the_outer_one_its_calls():
    def with_a_loader(image):
        inner = all_of(slabloader.DataLoader(Doing(lambda each: each), 2, collate_fn=list))
        return is_deferred(image.crop((1, 1, 9, 9))), seen(inner[0]), seen(image)

    dataset = Doing(with_a_loader, 1)
    assert all_of(slabloader.DataLoader(dataset, collate_fn=list)) == [(True, *dataset[0][1:])]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_with_its_own_iterator_until_uninstall(workers):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = StatefulDataLoader(Doing(is_deferred), 2, collate_fn=list, num_workers=workers)
    slabloader.install()
    try:
        assert all_of(loader) == [True] * 4
        assert (
            all_of(slabloader.torch_internals.StockLoader(loader.dataset, 2, collate_fn=list)) == [False] * 4
        )
    finally:
        slabloader.uninstall()
    assert all_of(loader) == [False] * 4


@pytest.mark.parametrize("name", ["resize", "load", "_new"])
def test_a_replaced_method_of_pillow_leaves_all_to_pillow(name, monkeypatch):
    iterator = iter(loader := slabloader.DataLoader(Doing(is_deferred), 2, collate_fn=list))
    assert next(iterator) == [True, True]
    stock = getattr(Image.Image, name)
    monkeypatch.setattr(Image.Image, name, lambda *arguments: stock(*arguments))
    assert next(iterator) == [False, False]
    assert f"{name} has been replaced" in steps_of(loader)["Pillow's functions"]


def test_an_interrupt_leaves_nothing_in_place():
    kept = []

    def interrupted(image):
        kept.append(image)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(slabloader.DataLoader(Doing(interrupted)))
    assert pillows_code() == STOCK and seen(kept[0]) == Doing(seen)[0]


def test_a_file_that_is_opened_by_name_is_closed_and_may_then_change(tmp_path):
    def overwritten(_):
        (path := tmp_path / "a.jpg").write_bytes(encoded(random.Random(1)))
        file = (image := Image.open(path)).fp
        converted = image.convert("RGB")
        path.write_bytes(b"")
        return file.closed, seen(converted)

    assert all_of(slabloader.DataLoader(Doing(overwritten, 1), collate_fn=list)) == [overwritten(None)]


def test_several_crops_of_an_image_decode_it_once(monkeypatch):
    def crops(image):
        source = image._im.held
        tiles = [image.crop((at, at, at + 9, at + 9)).tobytes() for at in range(3)]
        return source._is_shared, source._whole is not None, len(set(tiles))

    found = all_of(slabloader.DataLoader(Doing(crops), 4, collate_fn=list))
    assert found == [(False, True, 3)] + [(True, True, 3)] * 3


def test_verify_raises_at_a_difference(monkeypatch):
    monkeypatch.setattr(Picture, "flipped", lambda self, flip: self)
    with pytest.raises(ValueError, match=r"Our Image\.transpose differs"):
        list(slabloader.DataLoader(Doing(ImageOps.mirror), collate_fn=list, fast_samples="verify"))


def test_a_function_stays_the_one_that_pickle_and_inspect_know():
    functions = Image.blend, Image.Image.convert

    def look(_):
        return [(pickle.dumps(each), inspect.signature(each), inspect.getsource(each)) for each in functions]

    assert all_of(slabloader.DataLoader(Doing(look, 1), collate_fn=list)) == [look(None)]


def test_small_parts_of_large_images_do_not_keep_those_alive():
    file, kept, held = io.BytesIO(), [], []
    Image.new("RGB", (2000, 1500)).save(file, "JPEG", progressive=True)

    def keep(_):
        kept.append(Image.open(io.BytesIO(file.getvalue())).convert("RGB").resize((9, 9)))
        held.append(sum(map(is_deferred, kept)))

    all_of(slabloader.DataLoader(Doing(keep, 12), 12, collate_fn=list))
    assert 0 < max(held) * 9e6 < 50e6


def test_copies_of_an_image_share_one_decoding():
    def copies(image):
        source, drawn = image._im.held, [image.copy() for _ in range(3)]
        decoded = [
            (each.putpixel((at, 0), (1, 2, 3)), source.in_pillow())[1] for at, each in enumerate(drawn)
        ]
        return len(set(map(id, decoded))), len({each.tobytes() for each in (image, *drawn)})

    assert all_of(slabloader.DataLoader(Doing(copies, 1), collate_fn=list)) == [(1, 4)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_load_refuses_is_a_bad_sample(workers):
    class Loading(Doing):
        def __getitem__(self, index):
            return loaded(None, Image.open(io.BytesIO(self.files[index]))).width

    dataset = Loading(None)
    dataset.files[1] = dataset.files[1][:-200]
    loader = slabloader.DataLoader(dataset, 4, num_workers=workers, on_error="skip")
    assert len(all_of(loader)) == 3 and [bad.index for bad in loader.bad_samples] == [1]
