"""What a program does to a known dataset, its steps or their libraries is noticed, whenever it does it."""

import contextlib
import functools
import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torchvision
from PIL import Image, ImageOps, JpegImagePlugin
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import functional, v2

import slabloader
from slabloader.known import self_check
from slabloader.known.chain import Chain
from slabloader.pixels import plan
from tests.libraries import known
from tests.libraries.known import as_seen, compared, epoch, in_memory, is_fast, reasons, usual

folder, one_thread = known.folder, known.one_thread


def wrapped(owner, name, after):
    def change(dataset, patch, stack):
        stock = getattr(owner, name)
        new = functools.wraps(stock)(lambda *arguments, **keywords: after(stock(*arguments, **keywords)))
        patch.setattr(owner, name, new)

    return change


def darker(picture):
    return picture.point(lambda value: value // 2)


def step(dataset, number):
    return dataset.transform.transforms[number]


def own_class(dataset, patch, stack):
    base = type(dataset)
    dataset.__class__ = type("Own", (base,), {"__getitem__": lambda self, at: base.__getitem__(self, 0)})


def double(dataset, patch, stack):
    stack.callback(torch.set_default_dtype, torch.float32)
    torch.set_default_dtype(torch.float64)


def global_hook(dataset, patch, stack):
    hook = torch.nn.modules.module.register_module_forward_hook
    stack.enter_context(hook(lambda _, __, result: result + 1 if torch.is_tensor(result) else None))


class NeverFlips(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return torch.ones(1) if func is torch.rand else func(*args, **kwargs or {})


# What the program does, and the words of the reason, or None if all is still fast.
CHANGES = {
    "probability": (lambda d, p, s: setattr(step(d, 1), "p", 1.0), None),
    "mean in place": (lambda d, p, s: step(d, -1).mean.__setitem__(0, 7.0), None),
    "a step less": (lambda d, p, s: d.transform.transforms.pop(1), None),
    "transform": (
        lambda d, p, s: setattr(d, "transform", v1.Compose([v2.Resize((9, 9)), v2.ToImage()])),
        None,
    ),
    "samples": (lambda d, p, s: setattr(d, "samples", d.samples[::-1]), None),
    "samples in place": (lambda d, p, s: d.samples.reverse(), None),
    "target_transform": (lambda d, p, s: setattr(d, "target_transform", lambda y: torch.rand(1) + y), None),
    "a step more": (lambda d, p, s: d.transform.transforms.insert(0, darker), "not a step that"),
    "subclass": (own_class, "its own __getitem__"),
    "loader": (lambda d, p, s: setattr(d, "loader", lambda _: Image.new("RGB", (9, 9))), "`loader`"),
    "hook": (lambda d, p, s: step(d, -1).register_forward_hook(lambda *given: given[2] * 2), "hook"),
    "hook before": (lambda d, p, s: step(d, 0).register_forward_pre_hook(lambda _, x: darker(*x)), "hook"),
    "global hook": (global_hook, "all modules"),
    "own forward": (lambda d, p, s: setattr(step(d, 1), "forward", darker), "`forward`"),
    "forward": (lambda d, p, s: wrapped(type(step(d, 1)), "forward", darker)(d, p, s), "replaced"),
    "getitem": (wrapped(datasets.DatasetFolder, "__getitem__", lambda it: (-it[0], 0)), "replaced"),
    "pil_loader": (wrapped(datasets.folder, "pil_loader", darker), "pil_loader has been replaced"),
    "hflip": (wrapped(torchvision.transforms._functional_pil, "hflip", darker), "hflip has been replaced"),
    "vflip for hflip": (lambda d, p, s: p.setattr(v1._functional_pil, "hflip", functional.vflip), "hflip"),
    "Pillow's flip": (lambda d, p, s: p.setattr(v1._functional_pil, "hflip", ImageOps.flip), "hflip"),
    "randn for rand": (lambda d, p, s: p.setattr(torch, "rand", torch.randn), "rand"),
    "randint": (wrapped(torch, "randint", lambda drawn: drawn * 0), "torch.randint has been"),
    "uniform_": (wrapped(torch.Tensor, "uniform_", lambda drawn: drawn / 2), "uniform_ has been"),
    "open": (wrapped(Image, "open", darker), "Image.open has been"),
    "resize": (wrapped(Image.Image, "resize", darker), "resize has been"),
    "convert": (wrapped(JpegImagePlugin.JpegImageFile, "convert", darker), "convert has been"),
    "default dtype": (double, "float64"),
    "mode": (lambda d, p, s: s.enter_context(NeverFlips()), "mode of torch"),
}


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_batches(folder, name, library):
    change, words = CHANGES[name]

    def run(kind, when):
        dataset = datasets.ImageFolder(folder, usual(library))
        loader = kind(Subset(dataset, range(12)), 4)
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            if when == 0:
                change(dataset, patch, stack)
            return epoch(loader, 0, lambda count: count == when and change(dataset, patch, stack)), loader

    unchanged, _ = run(torch.utils.data.DataLoader, None)
    for when in (0, 1):
        (theirs, _), (ours, loader) = run(torch.utils.data.DataLoader, when), run(slabloader.DataLoader, when)
        is_right, matters = ours == theirs, theirs != unchanged
        assert is_right and matters
        assert is_fast(reasons(loader)) if words is None else words in str(reasons(loader))


def test_a_patch_from_before_our_import(folder):
    program = f"""
import functools, torch
from torchvision import datasets, transforms as T
T.RandomResizedCrop.get_params = staticmethod(functools.wraps(T.RandomResizedCrop.get_params)(
    lambda *_: (0, 0, 9, 9)))
torch.utils.data.TensorDataset.__getitem__ = lambda self, index: 7
import slabloader
dataset = datasets.ImageFolder({str(folder)!r}, T.Compose([T.RandomResizedCrop(8), T.ToTensor()]))
loader = slabloader.DataLoader(dataset)
assert next(iter(loader))[0][0].equal(dataset[0][0])
assert "get_params has been replaced" in str(loader.stats()["fast_samples"])
assert next(iter(slabloader.DataLoader(torch.utils.data.TensorDataset(torch.zeros(1))))) == 7
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_target_transform_that_changes_the_steps():
    def run(kind):
        dataset = in_memory(datasets.CIFAR10, usual())
        dataset.target_transform = lambda label: setattr(step(dataset, 1), "p", label % 2) or label
        return epoch(kind(dataset, 4))

    assert (run(slabloader.DataLoader) == run(torch.utils.data.DataLoader)) is True


def test_worker_init_fn_comes_first(folder):
    def swap(worker):
        torch.utils.data.get_worker_info().dataset.transform = usual(v2)

    found = compared(datasets.ImageFolder(folder, usual()), num_workers=1, worker_init_fn=swap)
    assert is_fast(found) and "ToImage" in found


def test_the_return_type_of_tv_tensors(folder):
    with tv_tensors.set_return_type("TVTensor"):
        assert "set_return_type" in str(compared(datasets.ImageFolder(folder, usual(v2))))


def test_a_subclass_of_a_step_is_not_known(folder):
    Resize = type("Resize", (v1.Resize,), {"forward": lambda self, picture: picture.resize((5, 5))})
    found = compared(datasets.ImageFolder(folder, v1.Compose([Resize(8), v1.ToTensor()])))
    assert (
        found["ImageFolder"]
        == "its step Resize must run for each sample (it is not a step that slabloader fuses)"
    )


@pytest.mark.parametrize(("name", "value"), [("max_size", 20), ("interpolation", "bilinear")])
def test_an_argument_that_only_the_library_refuses(folder, name, value):
    dataset = datasets.ImageFolder(folder, v1.Compose([v1.Resize((8, 8)), v1.ToTensor()]))
    assert is_fast(compared(dataset))
    setattr(step(dataset, 0), name, value)
    assert "raises" in compared(dataset)["ImageFolder"]


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomCrop(22, pad_if_needed=True, fill="red", padding_mode="edge"), v1.ToTensor()],
        [v1.RandomCrop(22, pad_if_needed=True, fill=""), v1.ToTensor()],
        [v2.ToImage(), v2.RandomCrop(22, pad_if_needed=True, fill=(1, 2, 3), padding_mode="edge")],
        [v1.Resize((8, 8)), v2.ToImage(), v1.RandomHorizontalFlip(0.02), v1.RandomVerticalFlip(0.02)],
    ],
)
def test_what_only_rare_samples_show(folder, steps):
    """The first three raise for a small picture, and the last changes its type when it flips."""
    dataset = datasets.ImageFolder(folder, v1.Compose(steps))
    compared(dataset, 1)
    compared(ConcatDataset([dataset] * 5), collate_fn=as_seen)


def test_a_transform_goes_with_its_dataset(folder):
    dataset = datasets.ImageFolder(folder, usual())
    transform = weakref.ref(dataset.transform)
    assert is_fast(compared(dataset))
    del dataset
    gc.collect()
    assert transform() is None


def test_an_unknown_version_is_left_alone(folder, monkeypatch):
    monkeypatch.setattr(torchvision, "__version__", "1.4.0+cpu")
    assert "torchvision is 1.4.0+cpu" in compared(datasets.ImageFolder(folder, usual()))["ImageFolder"]


@pytest.fixture
def break_rendering(monkeypatch):
    def break_it():
        def render(self, sources, drawn, address, *more):
            drawn.plans[-1, -1, plan.FLIPS] ^= plan.UPSIDE_DOWN
            return stock(self, sources, drawn, address, *more)

        stock = Chain.render
        monkeypatch.setattr(Chain, "render", render)

    monkeypatch.setattr(self_check, "_verdicts", {})
    return break_it


def test_a_failed_self_check_leaves_all_to_the_library(folder, break_rendering):
    break_rendering()
    assert "self-check" in compared(datasets.ImageFolder(folder, usual()))["ImageFolder"]


@pytest.mark.parametrize("collate_fn", [None, as_seen])
def test_verify(folder, break_rendering, collate_fn):
    dataset, options = datasets.ImageFolder(folder, usual()), {"fast_samples": "verify", "on_error": "skip"}
    assert is_fast(compared(dataset, ours=options, collate_fn=collate_fn))
    break_rendering()
    with pytest.raises(
        ValueError, match=r"sample 0 \(.*c0/00.jpg\) differs .* field 0 .* --fast-samples off"
    ):
        list(slabloader.DataLoader(dataset, 4, collate_fn=collate_fn, **options))


def test_workers_inherit_the_self_check(folder, monkeypatch, tmp_path):
    def objection(*arguments):
        with (tmp_path / "log").open("a") as log:
            log.write("checked\n")
        return stock(*arguments)

    stock = self_check._objection
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_objection", objection)
    for _ in range(2):
        assert is_fast(compared(datasets.ImageFolder(folder, usual()), num_workers=2))
    assert (tmp_path / "log").read_text() == "checked\n"


def test_what_another_thread_draws_meanwhile_is_not_used_again(monkeypatch):
    """The batch is then made again, from the numbers that follow."""
    dataset, states = ConcatDataset([in_memory(datasets.CIFAR10, usual())]), []
    iterator, stock = iter(slabloader.DataLoader(dataset, 12)), Chain.render

    def render(*arguments):
        monkeypatch.undo()
        (thread := threading.Thread(target=torch.rand, args=(5,))).start()
        thread.join()
        return stock(*arguments)

    class Noting(slabloader.known.draws.Draws):
        def commit(self):
            if not (is_committed := super().commit()):
                states.append(torch.get_rng_state())
            return is_committed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabloader.known.pictures, "Draws", Noting)
        monkeypatch.setattr(Chain, "render", render)
        images, _ = next(iterator)
    (state,) = states
    torch.set_rng_state(state)
    assert images.equal(torch.stack([image for image, _ in dataset]))
