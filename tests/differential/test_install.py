"""Under install(), a program observes what it observes on stock torch. SLABLOADER_PROGRAMS draws more."""

import os

import pytest
import torch

import slabloader
from tests.differential.programs import Run, draw_program


@pytest.fixture
def one_thread():
    """OpenMP's threads would hang a forked child."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLABLOADER_PROGRAMS", 100))))
def test_a_drawn_program(seed, one_thread):
    program = draw_program(seed)
    theirs = Run(program).seen
    slabloader.install()
    try:
        ours = Run(program).seen
    finally:
        slabloader.uninstall()
    assert slabloader.report()[-1]["accelerated"], program
    for step, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        assert our == their, (step, program)
    assert len(ours) == len(theirs), program
