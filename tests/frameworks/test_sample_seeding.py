"""Sample seeding and the options that need it, in frameworks that shard, rebuild and resume a loader."""

import pytest
import torch

from slabloader import DataLoader
from slabloader.loader.config import AutoWorkers
from tests.frameworks.data import Augmented, listed, seed_all
from tests.frameworks.ranks import in_ranks, own_rank, run_in_ranks
from tests.frameworks.test_lightning import around, assert_resumes, shuffled, validation

AHEAD = {"num_workers": "auto", "persistent_workers": True, "prefetch_next_epoch": True}


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_keeps_the_options_and_resumes(lit, tmp_path, ranks):
    def check():
        make = shuffled(length=9 * ranks, **AHEAD)
        unbroken = assert_resumes(lit, tmp_path, make, around(5), max_epochs=2)
        assert lit.fit(shuffled(length=9 * ranks, seeding="sample"), max_epochs=2).seen == unbroken.seen
        trainer = lit.trainer(max_epochs=1)
        trainer.fit(lit.ValidatedModel(make, validation))
        rebuilt = trainer.train_dataloader
        assert type(rebuilt.num_workers) is AutoWorkers and rebuilt.prefetch_next_epoch

    run_in_ranks(ranks, check)


@in_ranks(2)
def test_accelerates_ranks_agree_on_the_order_and_draw_apart(hf):
    def run(configuration, seeded, **options):
        seed_all(own_rank())
        generator = torch.Generator().manual_seed(own_rank()) if seeded else None
        accelerator = hf.accelerator(**configuration)
        loader = DataLoader(Augmented(12), 2, shuffle=True, generator=generator, seeding="sample", **options)
        with hf.prepare(accelerator, loader) as prepared:
            return [[accelerator.gather(batch) for batch in prepared] for _ in range(2)]

    for configuration in ({}, {"use_seedable_sampler": True, "data_seed": 3}, {"split_batches": True}):
        for seeded in (False, True):
            epochs = run(configuration, seeded)
            first, second = (torch.cat([batch["index"] for batch in each]).tolist() for each in epochs)
            assert first != second and sorted(first) == sorted(second) == list(range(12))
            assert torch.cat([batch["x"] for each in epochs for batch in each]).unique().numel() == 72
    assert list(map(listed, run(configuration, seeded, num_workers=2))) == list(map(listed, epochs))


@in_ranks(1)
def test_the_trainer_takes_the_options(hf, tmp_path):
    def seen(options, **settings):
        trainer = hf.trainer(
            hf.SlabTrainer, tmp_path, hf.Sentences(8), settings=settings, loader_options=options
        )
        trainer.train()
        return trainer.seen

    ahead = {"prefetch_next_epoch": True}
    expected = seen({"seeding": "sample"}, dataloader_num_workers=0)
    assert seen(ahead, dataloader_num_workers=2, dataloader_persistent_workers=True) == expected
    with pytest.raises(ValueError, match="Set persistent_workers=True"):
        seen(ahead)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainer_resumes_with_the_same_augmentations(hf, tmp_path, ranks):
    def seen(workers, checkpoint=None):
        settings = {"save_strategy": "no" if checkpoint else "steps", "save_steps": 1}
        trainer = hf.trainer(
            hf.SlabTrainer,
            tmp_path,
            hf.Sentences(6 * ranks),
            settings=settings | {"dataloader_num_workers": workers},
            loader_options={"seeding": "sample"},
        )
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return trainer.seen

    def check():
        unbroken = seen(0)
        for step in (1, 3, 5):
            assert seen(1, step) == unbroken[step:]

    run_in_ranks(ranks, check)
