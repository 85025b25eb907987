"""The draws in C are torch's, and no moves make a plan that the engine refuses."""

import random

import numpy as np
import pytest
import torch

from slabloader import pixels
from slabloader.known.backend import Planner, Twister
from slabloader.known.draws import Draws

pytestmark = pytest.mark.native
END = "end_stage", (), (), "never"


@pytest.mark.parametrize("before", [0, 1, 623, 624, 625])
def test_uniform_numbers_from_any_position(before):
    ours, theirs = (torch.Generator().manual_seed(2**40 + before) for _ in range(2))
    for generator in (ours, theirs):
        torch.empty(before, dtype=torch.int32).random_(generator=generator)
    draws, number = Draws(ours), torch.empty(1)
    expected = [number.uniform_(-0.3, 0.7, generator=theirs).item() for _ in range(1300)]
    assert [draws.twister.uniform(-0.3, 0.7) for _ in expected] == expected
    assert not ours.get_state().equal(theirs.get_state())
    assert draws.commit() and ours.get_state().equal(theirs.get_state())


def test_a_commit_fails_if_another_has_drawn_and_sets_nothing_back():
    generator = torch.Generator().manual_seed(0)
    draws = Draws(generator)
    draws.twister.uniform(0, 1)
    taken = torch.rand(50, generator=generator)
    assert not draws.commit()
    assert not torch.isin(torch.rand(50, generator=generator), taken).any()


def test_a_seed_for_each_row():
    planner, seeds = Planner([("random_crop", (1, 1, 0, 1), (), "never"), END]), [0, 5, 2**32 - 1]
    plans, _, _ = planner.plan(Twister(True), 100, 100, np.arange(3), seeds)
    expected = [torch.randint(100, (2,), generator=torch.Generator().manual_seed(each)) for each in seeds]
    assert plans[0, :, 7:9].tolist() == torch.stack(expected).tolist()


@pytest.mark.parametrize("state", [np.zeros(10, np.uint8), np.zeros(5056, np.uint8)])
def test_a_state_of_another_layout_is_refused(state):
    with pytest.raises(ValueError, match="Mersenne"):
        Twister(True).load(state)


def test_any_moves_give_a_plan_inside_the_limits_or_none():
    rng, twister, planned = random.Random(0), Twister(True), 0
    twister.seed(0)

    def side():
        return rng.choice([1, 2, 7, 30, 30, 30, 1 << 20])

    def real():
        return rng.choice([0, -1, 0.1, 0.5, 1, 1, 90, 1e9])

    for _ in range(3000):
        kinds = rng.choices(["pad", "center_crop", "random_crop", "random_box", "given_box", "flip"], k=2)
        kinds.insert(rng.randrange(3), rng.choice(["resize", "resize_short", "to_tensor"]))
        pads = rng.choice(["never", "once", "again"])
        moves = [(kind, [side() for _ in range(4)], [real() for _ in range(6)], pads) for kind in kinds]
        height, width, box = side(), side(), [rng.randint(-1, 9) for _ in range(4)]
        if (
            result := Planner([*moves, END]).plan(twister, height, width, np.zeros(1, np.int64), None, box)
        ) is None:
            continue
        plans, (size,), _ = result
        assert min(size) >= 1 and np.abs(plans).max() <= 1 << 21
        if max(height, width, plans.max(), *size) < 200:
            row = np.empty(size, np.uint8)
            renderer = pixels.Renderer((1, *size), resizer=pixels.resizer("bilinear", "pillow"))
            assert renderer.write([np.zeros((height, width, 1), np.uint8)], plans[0], row.ctypes.data) == []
            planned += 1
    assert planned > 100
