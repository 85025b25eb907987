import numpy as np
import pytest
import torch

from slabloader import pixels
from tests.pixels.helpers import FILTERS, FUZZ, cropped, random_box, resized_by_pillow

pytestmark = pytest.mark.native


def resized_by_torch(image, size, filter):
    batch = torch.from_numpy(image[None].transpose(0, 3, 1, 2))
    return (
        torch.nn.functional.interpolate(batch, size, mode=filter, antialias=True)[0].permute(1, 2, 0).numpy()
    )


STOCK = {"pillow": resized_by_pillow, "torch": resized_by_torch}


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("like", STOCK)
def test_random_sizes(like, filter):
    rng, resizer = np.random.default_rng(0), pixels.resizer(filter, like)
    for _ in range(150 * FUZZ):
        height, width, *size = (int(rng.integers(1, rng.choice([4, 40, 150, 500]))) for _ in range(4))
        size[1] += like == "torch"  # Its kernel fails for a width of 1.
        image = rng.integers(0, 256, (height, width, rng.choice([1, 3, 3])), np.uint8)
        if rng.random() < 0.3:  # Black beside white makes the cubic overshoot.
            image = image // 128 * 255
        if rng.random() < 0.3:
            image = image.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        expected, window = STOCK[like](image, size, filter), random_box(rng, *size)
        assert np.array_equal(resizer.resize(image, size), expected), (image.shape, size)
        assert np.array_equal(resizer.resize(image, size, window), cropped(expected, window))


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("like", STOCK)
def test_usual_and_extreme_sizes(like, filter):
    rng = np.random.default_rng(0)
    for shape, size in [
        ((375, 500), (256, 341)),
        ((1200, 1600), (224, 224)),
        ((32, 32), (384, 384)),
        ((448, 448), (224, 224)),
        ((2, 60_000), (2, 2)),
        ((60_000, 2), (3, 40)),
        ((2, 2), (2, 40_000)),
    ]:
        image = rng.integers(0, 256, (*shape, 3), np.uint8)
        assert np.array_equal(
            pixels.resizer(filter, like).resize(image, size), STOCK[like](image, size, filter)
        )


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="no 'nearest' filter"):
        pixels.resizer("nearest", "pillow")
    with pytest.raises(ValueError, match=r"\(0, 3, 4, 2\) is not inside an image of \(4, 4\)"):
        pixels.resizer("bilinear", "pillow").resize(np.zeros((8, 8, 3), np.uint8), (4, 4), (0, 3, 4, 2))
