"""Each known dataset, in each way of loading it, with good files and bad ones."""

import io
import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import ConcatDataset, Subset, random_split
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import slabloader
from slabloader.datasets.cache.pixels import PixelCache
from slabloader.integrations import registry
from slabloader.integrations.closing_report import closing_report
from tests.libraries import known
from tests.libraries.known import as_seen, compared, epoch, exactly, in_memory, is_fast, reasons, usual

folder, one_thread = known.folder, known.one_thread
SMALL = v1.Compose(
    [v1.RandomCrop(24, 4), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5], [0.2])]
)


@pytest.mark.parametrize("name", ["CIFAR10", "MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "SVHN"])
def test_datasets_in_memory(name):
    dataset = in_memory(getattr(datasets, name), SMALL)
    assert is_fast(compared(dataset, shuffle=True, ours={"fast_samples": "verify"}))
    assert is_fast(compared(dataset, collate_fn=as_seen))
    assert is_fast(compared(dataset, None))
    assert is_fast(compared(dataset, sampler=[-1, 0, 11, -12, 1, 12, 2, 3, 4]))


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(12),
        np.arange(12, dtype=np.int32),
        list(np.arange(12)),
        torch.arange(12),
        torch.rand(12, 3),
        [True, False] * 6,
        [0.5] * 12,
        list("abcdefghijkl"),
        [2**63] * 12,
        list(range(6)),
    ],
)
def test_any_labels(labels):
    for kind in (datasets.CIFAR10, datasets.MNIST):
        dataset = in_memory(kind, SMALL, targets=labels)
        compared(dataset)
        compared(dataset, collate_fn=as_seen)


@pytest.mark.parametrize("data", [np.zeros((12, 32, 32, 4), np.uint8), np.ones((12, 32, 32), np.float32)])
def test_other_pictures_are_left_alone(data):
    assert "not bytes" in compared(in_memory(datasets.CIFAR10, SMALL, data=data))["CIFAR10"]


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_padding_after_the_conversion(library, mode):
    crop, normalize = library.RandomCrop(32, 4, padding_mode=mode), library.Normalize([0.5], [0.2])
    first = [v1.ToTensor(), crop, library.RandomHorizontalFlip(), normalize]
    assert is_fast(compared(in_memory(datasets.CIFAR10, library.Compose(first))))
    found = compared(in_memory(datasets.CIFAR10, library.Compose([v1.ToTensor(), normalize, crop])))
    assert is_fast(found) if mode == "reflect" else "no pixel can have" in found["RandomCrop"]


@pytest.mark.parametrize("second", [True, 1.5, torch.tensor([2]), np.uint64(2), 2**70], ids=repr)
def test_any_index_in_mid_batch(folder, second):
    dataset = datasets.ImageFolder(folder, usual())
    for each in (dataset, Subset(dataset, np.arange(12))):
        compared(each, 1, batch_sampler=[[1, second], [1, 2]])
    compared(Subset(in_memory(datasets.CIFAR10, SMALL), [1, second]))


def test_imagenet(folder):
    dataset = datasets.ImageFolder(folder, usual())
    dataset.__class__ = datasets.ImageNet
    assert compared(dataset)["ImageNet"] is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collate_fn": as_seen},
        {"num_workers": 2},
        {"num_workers": 2, "collate_fn": as_seen},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_inside_wrappers(folder, options):
    files, cifar = datasets.ImageFolder(folder, usual()), in_memory(datasets.CIFAR10, SMALL)
    both = ConcatDataset([Subset(files, torch.tensor([3, 1, -1])), Subset(cifar, np.arange(5)), files])
    part, _ = random_split(both, [17, 3], torch.Generator().manual_seed(0))
    assert is_fast(compared(part, shuffle=True, **options))


def test_beside_an_unknown_part(folder):
    found = compared(
        ConcatDataset([datasets.ImageFolder(folder, usual()), [(torch.ones(3, 24, 24), 1)] * 3]), 5
    )
    assert found.pop("list") and is_fast(found)


@pytest.mark.parametrize(
    "options",
    [
        {"is_training": False},
        {"is_training": False, "interpolation": "bicubic", "use_prefetcher": True},
        {"is_training": True, "color_jitter": None, "interpolation": "random"},
        {"is_training": True, "color_jitter": None, "use_prefetcher": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:unclosed file")  # timm leaves that to the garbage collector
def test_timm(folder, tmp_path, options):
    timm = pytest.importorskip("timm.data")
    shutil.copytree(folder, tmp_path / "files")
    (tmp_path / "files/c1/01.jpg").write_bytes(b"timm goes on to the next file")
    dataset = timm.ImageDataset(str(tmp_path / "files"), transform=timm.create_transform(24, **options))
    assert is_fast(compared(dataset, ours={"fast_samples": "verify"}))
    assert is_fast(compared(dataset, collate_fn=as_seen))
    assert is_fast(compared(dataset, num_workers=1, collate_fn=timm.loader.fast_collate))


@pytest.mark.filterwarnings("ignore:unclosed file")
def test_a_later_timm_is_left_alone(folder, monkeypatch):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr(timm, "__version__", "1.0.333")
    dataset = timm.data.ImageDataset(str(folder), transform=usual())
    assert "timm is 1.0.333" in compared(dataset)["ImageDataset"]


def odd_files():
    picture = known.picture(np.random.default_rng(0), 50, 60)

    def saved(picture, kind="JPEG", **options):
        picture.save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    plain = saved(picture)
    return {
        "png": saved(picture.convert("RGBA"), "PNG"),
        "palette": saved(picture.convert("P"), "PNG"),
        "grey": saved(picture.convert("L")),
        "cmyk": saved(picture.convert("CMYK")),
        "progressive": saved(picture, progressive=True),
        "damaged": plain[:-300] + bytes(range(100)) + plain[-200:],
        "cut short": plain[:-300] + plain[-2:],
        "truncated": plain[:-100],
        "empty": b"",
        "missing": None,
    }


@pytest.fixture(scope="module")
def odd_folder(tmp_path_factory):
    root = known.write_folder(tmp_path_factory.mktemp("odd"), 33)
    dataset = datasets.ImageFolder(root, usual())
    for at, data in enumerate(odd_files().values()):
        path = dataset.samples[3 * at + 1][0]
        os.unlink(path) if data is None else type(root)(path).write_bytes(data)
    return dataset


@pytest.mark.parametrize("loads_truncated", [False, True])
@pytest.mark.parametrize("collate_fn", [None, as_seen])
def test_an_odd_file_in_mid_batch(odd_folder, collate_fn, loads_truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    assert is_fast(compared(odd_folder, 3, collate_fn=collate_fn))


def test_pillows_limit_on_pixels(folder, monkeypatch):
    dataset = datasets.ImageFolder(folder, usual())
    assert is_fast(compared(dataset))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        next(iter(slabloader.DataLoader(dataset, 4)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_are_named_by_their_paths(odd_folder, on_error, workers):
    seen, options = [], {"on_error": on_error, "max_bad_fraction": 1, "num_workers": workers}
    for fast in (True, False):
        loader = slabloader.DataLoader(Subset(odd_folder, range(3, 33)), 4, fast_samples=fast, **options)
        seen.append((epoch(loader), [bad.description for bad in loader.bad_samples]))
    assert (seen[0] == seen[1]) is True
    assert seen[0][1] == [odd_folder.samples[at][0] for at in (22, 25, 28)]


def test_an_error_names_the_path(odd_folder):
    with pytest.raises(OSError, match=rf"(?s)truncated.*sample 22 \({odd_folder.samples[22][0]}\)"):
        list(slabloader.DataLoader(odd_folder, 4))


@pytest.fixture
def installed():
    yield slabloader.install
    slabloader.uninstall()


def test_install_and_the_closing_report(folder, installed):
    fast, slow = (datasets.ImageFolder(folder, usual()) for _ in range(2))
    slow.transform.transforms.insert(1, v1.ColorJitter(0.4))
    loaders = [torch.utils.data.DataLoader(each, 4, num_workers=1) for each in (fast, slow)]
    theirs = [*map(epoch, loaders)]
    installed()
    assert ([*map(epoch, loaders)] == theirs) is True
    text = closing_report(registry.records()[-2:])
    assert (
        "Fast: ImageFolder, RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize, JPEG decoding."
        in text
    )
    assert "Not fast: ImageFolder, because its step ColorJitter must run for each sample" in text
    assert re.search("Fast: .*ToTensor", text.partition("must run for each sample")[2])
    installed(fast_samples=False)
    epoch(loaders[0])
    assert "switched off" in slabloader.report()[-2]["fast_samples"][0]["reason"]


def test_the_cache_changes_no_batch(odd_folder, installed, tmp_path):
    dataset = ConcatDataset(
        [odd_folder, own := datasets.ImageFolder(known.write_folder(tmp_path), usual(v2))]
    )
    loader = torch.utils.data.DataLoader(dataset, 3, num_workers=1)
    before = epoch(loader)
    installed(cache="17MiB")
    assert (epoch(loader) == epoch(loader) == before) is True
    assert {"name": "cache", "fast": True, "reason": None} in slabloader.report()[-1]["fast_samples"]
    assert PixelCache.of_machine(17 << 20).stats()["cached"] > 20
    shutil.copyfile(own.samples[0][0], own.samples[1][0])
    ours = epoch(loader)
    slabloader.uninstall()
    assert (ours == epoch(loader) != before) is True


def test_spawned_workers_fill_the_cache_of_the_machine(folder, installed):
    def two_epochs(**options):
        dataset = datasets.ImageFolder(folder, usual(v2))
        loader = torch.utils.data.DataLoader(dataset, 4, num_workers=1, persistent_workers=True, **options)
        return epoch(loader), epoch(loader)

    theirs = two_epochs()
    installed(cache="11MiB")
    assert (two_epochs(multiprocessing_context="spawn") == theirs) is True
    assert PixelCache.of_machine(11 << 20).stats()["cached"] == 12


@pytest.mark.parametrize("in_files", [False, True])
def test_sample_seeding(folder, in_files):
    dataset = datasets.ImageFolder(folder, usual()) if in_files else in_memory(datasets.CIFAR10, SMALL)
    ways = [{"fast_samples": False}, {}, {"fast_samples": "verify"}, {"num_workers": 2}]
    for more in ({}, {"collate_fn": as_seen}):
        loaders = [slabloader.DataLoader(dataset, 5, True, seeding="sample", **way, **more) for way in ways]
        first, *others = (epoch(loader)[0] for loader in loaders)
        assert [other == first for other in others] == [True] * 3 and is_fast(reasons(loaders[-1]))


def test_threads_leave_the_draws_to_the_library(folder):
    loader = slabloader.DataLoader(datasets.ImageFolder(folder, usual()), 4, concurrency=2)
    with loader:
        assert len(list(loader)) == 3 and "threads" in reasons(loader)["ImageFolder"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_in_either_way(folder, workers):
    def loader(fast):
        dataset = datasets.ImageFolder(folder, usual())
        return slabloader.DataLoader(dataset, 2, True, num_workers=workers, fast_samples=fast)

    for saves_fast in (True, False):
        torch.manual_seed(0)
        with loader(saves_fast) as first, loader(not saves_fast) as second:
            batches = iter(first)
            next(batches), next(batches), next(batches)
            state, generator = first.state_dict(), torch.get_rng_state()
            rest = exactly(list(batches))
            second.load_state_dict(state)
            torch.set_rng_state(generator)
            assert (exactly(list(second)) == rest) is True


class Numbering:
    """A collate function whose count a new worker cannot know."""

    count = 0

    def __call__(self, samples):
        self.count += 1
        if self.count == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor(self.count)


def test_a_new_worker_must_prove_the_collate_function(folder):
    loader = slabloader.DataLoader(
        datasets.ImageFolder(folder, usual()), num_workers=1, collate_fn=Numbering()
    )
    with loader, pytest.raises(slabloader.WorkerError, match="on_worker_death"):
        list(loader)


def test_a_new_worker_goes_on_with_the_same_draws(folder, tmp_path):
    def note_pid(worker):
        (tmp_path / "pid").write_text(str(os.getpid()))

    def kill(count):
        if count == 2:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)

    dataset = datasets.ImageFolder(folder, usual())
    with slabloader.DataLoader(dataset, 1, num_workers=1, worker_init_fn=note_pid) as loader:
        is_same = epoch(loader, 0, kill) == epoch(torch.utils.data.DataLoader(dataset, 1, num_workers=1))
        assert is_same and loader.stats()["restarts"] == 1
