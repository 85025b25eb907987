"""Hand-written datasets and real augmentations give torch's bytes, strides and draws."""

import gc
import pickle
import random
import weakref

import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import functional, v2

import slabloader
from tests.libraries import known
from tests.libraries.known import MEAN, STD, as_seen, compared, epoch, reasons, usual
from tests.libraries.test_known_chains import chain

one_thread = known.one_thread


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Smaller pictures would be decoded at once."""
    return known.write_folder(tmp_path_factory.mktemp("folder"), scale=3)


class Listed:
    def __init__(self, folder, transform, mode="RGB", repeats=2):
        self.paths, self.transform, self.mode = sorted(folder.glob("*/*.jpg")) * repeats, transform, mode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert(self.mode))


def augmentation(rng, library):
    how = rng.choice(
        [v1.InterpolationMode.NEAREST, v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC]
    )
    fill = rng.choice([None, 128])
    return rng.choice(
        [
            lambda: library.ColorJitter(0.4, 0.4, 0.4, 0.2),
            lambda: library.RandAugment(3, interpolation=how, fill=fill),
            lambda: library.TrivialAugmentWide(interpolation=how, fill=fill),
            lambda: library.AutoAugment(interpolation=how, fill=fill),
            lambda: library.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, how),
            lambda: library.RandomRotation(30, how, expand=True),
            lambda: library.RandomGrayscale(0.5),
            lambda: library.RandomApply([library.GaussianBlur(3)]),
            lambda: library.Lambda(lambda picture: picture),
        ]
    )()


def test_random_chains_with_augmentations(folder):
    fused = 0
    for seed in range(120):
        mode = (rng := random.Random(seed)).choice(["RGB", "RGB", "RGB", "L"])
        transform = chain(rng, len(mode))
        library = v2 if isinstance(transform, v2.Compose) else v1
        for _ in range(rng.randrange(3)):
            # They get images, since torch's affine transform of a tensor does not always repeat itself.
            names = [type(step).__name__ for step in transform.transforms]
            last = next(at for at, name in enumerate(names) if name.endswith(("ToTensor", "ToImage")))
            transform.transforms.insert(rng.randint(0, last), augmentation(rng, library))
        transform.transforms += [torch.clone] * (rng.random() < 0.3)
        found = compared(Listed(folder, transform, mode), 4, seed, collate_fn=as_seen)
        fused += found.get("Normalize", "") is None
    assert fused > 25


@pytest.mark.parametrize("fast", [True, "verify"])
@pytest.mark.parametrize("recipe", ["rand-m9-mstd0.5-inc1", "augmix-m5-w4-d2", "v0", "3a", None])
def test_timms_recipes(folder, recipe, fast):
    options = {"auto_augment": recipe, "interpolation": "random", "re_prob": 0.5, "re_mode": "pixel"}
    transform = create_transform(56, is_training=True, color_jitter=0.4, **options)
    dataset = torch.utils.data.ConcatDataset([datasets.ImageFolder(folder, transform)] * 5)
    found = compared(dataset, ours={"fast_samples": fast})
    assert [found[name] for name in ("JPEG decoding", "Image.resize", "MaybeToTensor", "Normalize")] == [
        None
    ] * 4
    assert found["RandomErasing"] and "must run for each sample" in found["ImageFolder"]


@pytest.mark.parametrize("transform", [usual(v1), usual(v2), usual(v2, tensor_first=True)])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_a_run_is_one_call(folder, transform, options):
    found = compared(Listed(folder, transform, repeats=4), **options)
    assert [found[type(step).__name__] for step in transform.transforms] == [None] * len(transform.transforms)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "1", "F"])
def test_functional_calls(folder, mode):
    def by_hand(picture):
        box = v1.RandomResizedCrop.get_params(picture, (0.3, 1), (0.75, 1.33))
        size = random.choice([(24, 24), (1, 9), (9, 1)])
        tensor = functional.to_tensor(functional.hflip(functional.resized_crop(picture, *box, size)))
        results = [
            tensor,
            functional.normalize(tensor, [0.5], (0.3,)),
            functional.normalize(tensor.mT, 0.5, 2.0),
        ]
        return [
            *results,
            functional.normalize(tensor.clone(), MEAN[: len(tensor)], STD[: len(tensor)], True)
            if mode == "RGB"
            else 0,
        ]

    found = compared(Listed(folder, by_hand, mode), collate_fn=as_seen, ours={"fast_samples": "verify"})
    assert (found["to_tensor"] is None) == (mode in ("RGB", "L"))
    assert mode != "RGB" or found["normalize"] is None


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
def test_changes_of_colour_give_the_same_image_with_its_info(folder, library):
    def changed(picture):
        names = ("brightness", "contrast", "saturation", "hue")
        results = [
            getattr(library.functional, f"adjust_{name}")(
                picture, random.uniform(-0.5, 0.5) + (name != "hue")
            )
            for name in names
        ]
        return [(each, sorted(each.info)) for each in results]

    compared(Listed(folder, changed), collate_fn=as_seen, ours={"fast_samples": "verify"})


CHANGES = {
    "an argument": lambda steps, patch: setattr(steps[1], "p", 1.0),
    "a step less": lambda steps, patch: steps.pop(1),
    "a step more": lambda steps, patch: steps.insert(1, lambda picture: picture.rotate(5)),
    "a hook": lambda steps, patch: steps[-1].register_forward_hook(lambda *given: given[2] * 2),
    "a function": lambda steps, patch: patch.setattr(v1._functional_pil, "hflip", lambda picture: picture),
    "one of ours": lambda steps, patch: patch.setattr(v1._functional_tensor, "normalize", lambda it, **_: it),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("is_within_a_batch", [False, True])
def test_a_change_is_noticed(folder, name, is_within_a_batch):
    def run(kind):
        transform, calls = usual(v1), []

        def changing(picture):
            calls.append(None)
            if is_within_a_batch and len(calls) == 14:
                CHANGES[name](transform.transforms, patch)
            return transform(picture)

        def between(count):
            if not is_within_a_batch and count == 4:
                CHANGES[name](transform.transforms, patch)

        with pytest.MonkeyPatch.context() as patch:
            return epoch(kind(Listed(folder, changing), 4), 0, between)

    is_same = run(slabloader.DataLoader) == run(torch.utils.data.DataLoader)
    assert is_same
    assert reasons_after_undoing(folder)["Normalize"] is None


def reasons_after_undoing(folder):
    epoch(loader := slabloader.DataLoader(Listed(folder, usual(v1)), 4))
    return reasons(loader)


def test_a_plan_keeps_no_dataset_alive(folder):
    dataset = Listed(folder, usual(v1))
    dataset.transform.transforms.insert(0, lambda picture, dataset=dataset: picture)
    assert compared(dataset)["Normalize"] is None
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert reference() is None


def test_the_cache_serves_a_hand_written_dataset(folder):
    dataset = Listed(folder, usual(v1))
    theirs = epoch(torch.utils.data.DataLoader(dataset, 4))
    slabloader.install(cache="8MiB")
    try:
        is_same = epoch(torch.utils.data.DataLoader(dataset, 4)) == theirs
        assert (
            is_same
            and {"name": "cache", "fast": True, "reason": None} in slabloader.report()[-1]["fast_samples"]
        )
    finally:
        slabloader.uninstall()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torchvisions_functions_can_be_pickled_and_scripted_while_a_batch_loads(folder):
    def look(picture):
        tensor = pickle.loads(pickle.dumps(steps))(picture)
        return torch.jit.script(v1.Normalize(MEAN, STD))(tensor)

    steps = v1.Compose([v1.Resize((9, 9)), functional.to_tensor])
    assert epoch(loader := slabloader.DataLoader(Listed(folder, look, repeats=1), 6))[0][0][0] is torch.Tensor
    assert reasons(loader)["to_tensor"] is None


def test_threads_that_load_at_once_never_get_the_same_numbers(folder):
    transform = create_transform(24, is_training=True, color_jitter=None)
    dataset = Listed(folder, lambda picture: (transform(picture), random.random())[1], repeats=30)
    drawn = torch.cat(list(slabloader.DataLoader(dataset, 8, concurrency=4))).tolist()
    assert len(set(drawn)) == len(drawn)


def test_pillows_limit_on_a_crop_holds_in_a_run(folder, monkeypatch):
    def limited(picture):
        with monkeypatch.context() as patch:
            patch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
            return transform(picture)

    transform = usual(v1)
    compared(Listed(folder, transform))
    assert set(epoch(slabloader.DataLoader(Listed(folder, limited), 4))[0]) == {Image.DecompressionBombError}
