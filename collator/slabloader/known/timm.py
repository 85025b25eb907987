"""What we know of timm: its dataset over a folder, and its plain steps."""

import random
import sys
from collections.abc import Sequence
from typing import Any

from slabloader.known import torchvision
from slabloader.known.backend import ABSENT
from slabloader.known.draft import Draft
from slabloader.known.guard import Guard
from slabloader.known.plan import Declined
from slabloader.known.registry import DATASETS, STEPS, Library
from slabloader.known.sources import Files

TIMM = Library("timm", (1, 0, 9), (1, 0, 32))  # Its features come with the last number.
_TRANSFORMS = "data.transforms"


@DATASETS.add(TIMM, "data.dataset", "ImageDataset")
def _image_dataset(dataset: Any, guard: Guard) -> Files:
    """It skips a file that it cannot read. That is left to its own code, like any other error."""
    reader = guard.attribute(dataset, "reader")
    folder = getattr(sys.modules.get("timm.data.readers.reader_image_folder"), "ReaderImageFolder", None)
    if folder is None or not isinstance(reader, folder):
        raise Declined("it does not read a folder")
    guard.reader(reader, folder)
    if guard.attribute(dataset, "load_bytes") or guard.attribute(dataset, "input_img_mode") != "RGB":
        raise Declined("it does not give pictures in RGB")
    if guard.item(guard.state(dataset), "_consecutive_errors") not in (ABSENT, 0):
        raise Declined("it is counting bad files, and only a sample of its own ends that")
    return Files(guard.attribute(reader, "samples"), guard)


@STEPS.add(TIMM, _TRANSFORMS, "ToTensor", "MaybeToTensor", "MaybePILToTensor")
def _convert(step: Any, draft: Draft) -> None:
    torchvision.TORCHVISION.require_known_version()
    torchvision.convert(step, draft)


@STEPS.add(TIMM, _TRANSFORMS, "RandomResizedCropAndInterpolation")
def _random_resized_crop(step: Any, draft: Draft) -> None:
    """It draws from Python's generator, which is quick enough in its own code."""
    torchvision.TORCHVISION.require_known_version()
    arguments = torchvision.read(step, draft)
    choices = arguments["interpolation"]
    chooses = isinstance(choices, tuple | list)
    new_picture = sys.modules["PIL.Image"].new

    def draw_box(height: int, width: int) -> tuple[Sequence[int], int]:
        box = step.get_params(new_picture("L", (width, height), None), step.scale, step.ratio)
        return box, random.choice(range(len(choices))) if chooses else 0

    draft.box_from_python(draw_box)
    draft.resize(
        arguments["size"], None, list(map(torchvision.filter_name, choices if chooses else [choices]))
    )
