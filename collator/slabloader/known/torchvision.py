"""What we know of torchvision: its datasets of pictures, and its plain steps in v1 and v2.

Each step's entry says where its pixels go. A step that only changes values is run itself, on every byte.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slabloader.known.draft import COLUMNS, ROWS, Draft, Padding
from slabloader.known.guard import Guard
from slabloader.known.plan import Declined
from slabloader.known.registry import DATASETS, STEPS, Library
from slabloader.known.sources import Arrays, Files

TORCHVISION = Library("torchvision", (0, 21), (0, 29))
_V1, _V2 = "transforms", "transforms.v2"
_PILLOWS_FILTERS = "nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"  # by their numbers

_Entry = Callable[[Any, Draft], None]


@DATASETS.add(TORCHVISION, "datasets", "DatasetFolder")
def _folder(dataset: Any, guard: Guard) -> Files:
    """ImageFolder and ImageNet are its subclasses."""
    folder, loader = sys.modules["torchvision.datasets.folder"], guard.attribute(dataset, "loader")
    if not any(loader is guard.name_in(folder, name) for name in ("default_loader", "pil_loader")):
        raise Declined("it has a `loader` of its own")
    guard.function(loader)
    if guard.result(sys.modules["torchvision"].get_image_backend) != "PIL":
        raise Declined("torchvision's image backend is not Pillow")
    return Files(guard.attribute(dataset, "samples"), guard)


@DATASETS.add(TORCHVISION, "datasets", "CIFAR10")
def _cifar(dataset: Any, guard: Guard) -> Arrays:
    data = _data(dataset, guard, np.ndarray, np.memmap)
    return Arrays(lambda: _with_channels(data), guard.attribute(dataset, "targets"), False, guard)


@DATASETS.add(TORCHVISION, "datasets", "MNIST")
def _mnist(dataset: Any, guard: Guard) -> Arrays:
    """FashionMNIST, KMNIST and EMNIST are its subclasses."""
    data = _data(dataset, guard, torch.Tensor)
    return Arrays(lambda: data.numpy()[..., None], guard.attribute(dataset, "targets"), True, guard)


@DATASETS.add(TORCHVISION, "datasets", "QMNIST")
def _qmnist(dataset: Any, guard: Guard) -> Arrays:
    data, labels = _data(dataset, guard, torch.Tensor), guard.attribute(dataset, "targets")
    if is_compatible := guard.attribute(dataset, "compat"):
        if type(labels) is not torch.Tensor or labels.ndim != 2:
            raise Declined("its labels are not a matrix")
        guard.result(lambda whole=labels: (whole.data_ptr(), whole.shape, whole.stride()))  # type: ignore[misc]
        labels = labels[:, 0]
    return Arrays(lambda: data.numpy()[..., None], labels, bool(is_compatible), guard)


@DATASETS.add(TORCHVISION, "datasets", "SVHN")
def _svhn(dataset: Any, guard: Guard) -> Arrays:
    data = _data(dataset, guard, np.ndarray, np.memmap)
    source = Arrays(lambda: data.transpose(0, 2, 3, 1), guard.attribute(dataset, "labels"), True, guard)
    if source.channels != 3:
        raise Declined("its pictures do not have three channels")
    return source


def _data(dataset: Any, guard: Guard, *kinds: type) -> Any:
    if type(data := guard.attribute(dataset, "data")) not in kinds:
        raise Declined(f"its `data` is a {type(data).__name__}")
    return data


def _with_channels(data: Any) -> Any:
    """Pillow takes two axes as grey, and refuses a third that has one channel."""
    return data if data.shape[3:] == (3,) else data[..., None]


def _step(*names: str) -> Callable[[_Entry], _Entry]:
    return lambda entry: STEPS.add(TORCHVISION, _V1, *names)(STEPS.add(TORCHVISION, _V2, *names)(entry))


def read(step: Any, draft: Draft, but: str | None = None) -> dict[str, Any]:
    arguments = draft.read(step, _kernels, but)
    if _is_v2(step):
        helpers = sys.modules["torchvision.tv_tensors._torch_function_helpers"]
        if draft.guard.item(vars(helpers), "_TORCHFUNCTION_SUBCLASS"):
            raise Declined("tv_tensors.set_return_type() has changed what operations return")
    return arguments


def _read_geometry(step: Any, draft: Draft) -> dict[str, Any]:
    """The type that v1 returns for a subclass would depend on what it draws."""
    if not (_is_v2(step) or draft.is_pillow or type(draft.values) is torch.Tensor):
        raise Declined("it is a step of v1, and gets a tv_tensors.Image")
    return read(step, draft)


def _kernels(function: Any) -> list[Any]:
    """A function of v2 looks up its kernel by the type of the picture. Programs cannot replace these."""
    if (utils := sys.modules.get("torchvision.transforms.v2.functional._utils")) is None:
        return []
    kinds = torch.Tensor, sys.modules["PIL.Image"].Image
    return [kernel for kind, kernel in utils._KERNEL_REGISTRY.get(function, {}).items() if kind in kinds]


def _is_v2(step: Any) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2")


@_step("Compose")
def _compose(step: Any, draft: Draft) -> None:
    steps = read(step, draft, but="transforms")["transforms"]
    if type(steps) not in (list, tuple):
        raise Declined("its `transforms` are not a list")
    draft.guard.contents(steps)
    for each in steps:
        draft.add(each)


@_step("ToTensor", "PILToTensor", "ConvertImageDtype")
@STEPS.add(TORCHVISION, _V2, "ToImage", "ToDtype", "ToPureTensor")
def convert(step: Any, draft: Draft) -> None:
    read(step, draft)
    draft.convert(step)


@_step("Normalize")
def _normalize(step: Any, draft: Draft) -> None:
    arguments = read(step, draft)
    for name in ("mean", "std"):
        values = arguments[name]
        for each in values if isinstance(values, list | tuple) or getattr(values, "ndim", None) else [values]:
            if isinstance(each, list | tuple) or set(getattr(each, "shape", ())) - {1}:
                raise Declined(f"its `{name}` is not one number for each channel")
    draft.convert(step)


@_step("RandomHorizontalFlip")
def _mirror(step: Any, draft: Draft) -> None:
    draft.flip(COLUMNS, *numbers([_read_geometry(step, draft)["p"]], 1))


@_step("RandomVerticalFlip")
def _turn_over(step: Any, draft: Draft) -> None:
    draft.flip(ROWS, *numbers([_read_geometry(step, draft)["p"]], 1))


@_step("CenterCrop")
def _center_crop(step: Any, draft: Draft) -> None:
    draft.center_crop(_pair(_read_geometry(step, draft)["size"]))


@_step("Pad")
def _pad(step: Any, draft: Draft) -> None:
    arguments = _read_geometry(step, draft)
    draft.pad(_sides(arguments["padding"]), _padding(step, draft))


@_step("RandomCrop")
def _random_crop(step: Any, draft: Draft) -> None:
    arguments = _read_geometry(step, draft)
    if (sides := arguments["padding"]) is not None:
        if _is_v2(step) and isinstance(sides, list | tuple) and len(sides) == 4:  # It has reordered them.
            sides = sides[0], sides[2], sides[1], sides[3]
        draft.pad(_sides(sides), _padding(step, draft))
    if_needed = _padding(step, draft) if arguments["pad_if_needed"] else None
    draft.random_crop(_pair(arguments["size"]), if_needed, always_draws=not _is_v2(step))


@_step("Resize")
def _resize(step: Any, draft: Draft) -> None:
    arguments = _read_geometry(step, draft)
    size = arguments["size"]
    size = size if isinstance(size, list | tuple) and len(size) in (1, 2) else [size]
    draft.resize(size, arguments["max_size"], [_filter(step, draft)])


@_step("RandomResizedCrop")
def _random_resized_crop(step: Any, draft: Draft) -> None:
    arguments = _read_geometry(step, draft)
    scale, ratio = numbers(arguments["scale"], 2), numbers(arguments["ratio"], 2)
    logarithms = arguments["_log_ratio"] if _is_v2(step) else torch.log(torch.tensor(ratio))
    draft.random_box(scale, numbers(logarithms.tolist(), 2), ratio)
    draft.resize(_pair(arguments["size"]), None, [_filter(step, draft)])


def numbers(values: Any, count: int) -> list[float]:
    is_good = isinstance(values, list | tuple) and len(values) == count
    if not is_good or not all(isinstance(each, int | float) and abs(each) < 1e9 for each in values):
        raise Declined(f"{values!r} is not made of {count} plain numbers")
    return list(values)


def _pair(size: Any) -> Any:
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise Declined("its `size` is not a height and a width")
    return size


def _sides(padding: Any) -> tuple[Any, ...]:
    """From torchvision's order, which is left, top, right and bottom."""
    sides = list(padding) if isinstance(padding, list | tuple) else [padding]
    if len(sides) not in (1, 2, 4):
        raise Declined("its `padding` is not one, two or four numbers")
    left, top, right, bottom = sides * (4 // len(sides))
    return top, bottom, left, right


def _padding(step: Any, draft: Draft) -> Padding:
    mode, fill = step.padding_mode, step.fill
    if _is_v2(step):
        if list(step._fill) != ["others"]:
            raise Declined("its `fill` depends on the type of the picture")
        fill = step._fill["others"]
    if mode not in ("constant", "edge", "reflect", "symmetric"):
        raise Declined(f"its `padding_mode` is {mode!r}")
    # The library judges a fill that it does not use too, and only once a picture needs padding.
    if isinstance(fill, list | tuple) and not (draft.is_pillow or (_is_v2(step) and mode == "constant")):
        raise Declined("its `fill` for a tensor is not one number")
    fill = list(fill) if isinstance(fill, list | tuple) else [0 if fill is None else fill]
    fill = numbers(fill * draft.channels if len(fill) == 1 else fill, draft.channels)
    if not all(each in range(256) for each in fill):
        raise Declined("its `fill` is not a byte for each channel")
    return mode, tuple(map(int, fill)) if mode == "constant" else (0,) * draft.channels


def filter_name(interpolation: Any) -> str:
    if isinstance(interpolation, int) and interpolation in range(len(_PILLOWS_FILTERS)):
        return _PILLOWS_FILTERS[interpolation]
    return str(getattr(interpolation, "value", interpolation))


def _filter(step: Any, draft: Draft) -> str:
    name = filter_name(step.interpolation)
    if step.antialias is False or not (draft.is_pillow or step.antialias):
        raise Declined("it has antialias switched off")
    if not (draft.is_pillow or (_is_v2(step) and _resizes_bytes(name))):
        raise Declined("it resizes a tensor in floating point")
    return name


def _resizes_bytes(name: str) -> bool:
    """Each version has its own list of the processors on which v2 does."""
    geometry = sys.modules["torchvision.transforms.v2.functional._geometry"]
    return bool(geometry._do_native_uint8_resize_on_cpu(geometry.InterpolationMode(name)))
