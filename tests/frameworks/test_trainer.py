import pytest
import torch

from slabloader import Collator, DataLoader, Pad, install, uninstall
from tests.frameworks.ranks import in_ranks, run_in_ranks


def padding():
    return Collator(pad={"input_ids": Pad(0, mask="attention_mask")})


def same_weights(one, other):
    return all(map(torch.equal, one.model.parameters(), other.model.parameters()))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 0)])
def test_training_and_evaluation_equal_torchs(hf, tmp_path, ranks, workers, caplog):
    def run(kind, collator):
        trainer = hf.trainer(kind, tmp_path, hf.Sentences(11), collator, {"dataloader_num_workers": workers})
        trainer.train()
        return trainer, trainer.evaluate()["eval_loss"], trainer.predict(hf.Sentences(5)).predictions.tolist()

    def check():
        expected, *results = run(hf.NotingTrainer, hf.pad_in_torch)
        plug_in = padding()
        for kind, collator in [(hf.NotingTrainer, plug_in), (hf.SlabTrainer, padding())]:
            found, *found_results = run(kind, collator)
            assert found.seen == expected.seen
            assert found_results == results
            assert same_weights(found, expected)
        assert plug_in.stats()["batches"] == len(expected.seen)
        assert not [record for record in caplog.records if record.name == "slabloader"]

    run_in_ranks(ranks, check)


@pytest.mark.parametrize("ranks", [1, 2])
def test_options_hold_after_a_resume_and_in_evaluation(hf, tmp_path, ranks):
    class Tolerant(hf.TrainerMixin, hf.NotingTrainer):
        loader_options = {"on_error": "replace", "on_worker_death": "raise", "max_bad_fraction": 0.0}  # noqa: RUF012

    def tolerant(**settings):
        dataset, options = hf.Sentences(12, bad={3, 4, 5, 6}), {"max_bad_fraction": 1.0}
        return hf.trainer(Tolerant, tmp_path, dataset, settings=settings, loader_options=options)

    def first_tokens(trainer):
        return [[row[0] for row in batch["input_ids"]] for batch in trainer.seen]

    def check():
        unbroken = tolerant(save_strategy="steps", save_steps=1, num_train_epochs=1)
        unbroken.train()
        resumed = tolerant(num_train_epochs=1, dataloader_persistent_workers=True)
        resumed.train(str(tmp_path / "checkpoint-1"))
        for found, expected in zip(first_tokens(resumed), first_tokens(unbroken)[1:], strict=True):
            assert not {4, 5, 6, 7} & set(found)
            assert len(found) == len(expected)
        resumed.eval_dataset = hf.Sentences(12)
        assert resumed.evaluate()["eval_loss"] > 0
        with resumed.get_eval_dataloader() as loader:
            assert isinstance(loader, DataLoader) and loader.on_worker_death == "raise"
            assert loader.stats()["batches"] == 6 // ranks  # the one that evaluate() used

    run_in_ranks(ranks, check)


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("is_installed", [False, True], ids=["mixin", "installed"])
@in_ranks(1)
def test_a_bad_sample_is_passed_over_in_training_alone(hf, tmp_path, policy, is_installed):
    dataset, settings = hf.Sentences(24, bad={3}), {"dataloader_num_workers": 0, "num_train_epochs": 1}
    settings["per_device_train_batch_size"] = 12
    if is_installed:
        install(on_error=policy)
        trainer = hf.trainer(hf.NotingTrainer, tmp_path, dataset, settings=settings)
    else:
        trainer = hf.trainer(
            hf.SlabTrainer, tmp_path, dataset, settings=settings, loader_options={"on_error": policy}
        )
    try:
        trainer.train()
        for run in (trainer.evaluate, trainer.predict):
            with pytest.raises(OSError, match="file 3 is corrupt"):
                run(dataset)
    finally:
        uninstall()


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_of_varied_sizes_resume_with_the_same_augmentations(hf, tmp_path, ranks):
    class Varied(hf.Sentences):
        def __getitem__(self, index):
            return super().__getitem__(range(self.length)[index]) | {
                "input_ids": [1] * (1 + 6 * (index % 4 == 0))
            }

    def collate(samples):
        return hf.pad_in_torch(
            [each | {"input_ids": [*each["input_ids"], int(torch.randint(32, ()))]} for each in samples]
        )

    def seen(checkpoint=None):
        settings = {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2}
        settings |= {
            "save_strategy": "no" if checkpoint else "steps",
            "save_steps": 1,
            "dataloader_num_workers": 0,
        }
        options = {"seeding": "sample"}
        trainer = hf.trainer(
            hf.SlabTrainer, tmp_path, Varied(12 * ranks), collate, settings, loader_options=options
        )
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return trainer.seen

    def check():
        unbroken = seen()
        assert len({len(batch["labels"]) for batch in unbroken}) > 1
        for step in (1, 5):
            assert seen(step) == unbroken[2 * step :]

    run_in_ranks(ranks, check)


@in_ranks(2)
def test_resume_equals_the_stock_trainers(hf, tmp_path):
    def resume(kind):
        trainer = hf.trainer(kind, tmp_path, hf.Sentences(12))
        trainer.train(str(tmp_path / "checkpoint-2"))
        return trainer

    saving = {"save_strategy": "steps", "save_steps": 2}
    hf.trainer(hf.SlabTrainer, tmp_path, hf.Sentences(12), settings=saving).train()
    ours, stock = resume(hf.SlabTrainer), resume(hf.NotingTrainer)
    assert len(ours.seen) == 4
    assert ours.seen == stock.seen
    assert same_weights(ours, stock)


def test_mistakes_are_refused(hf):
    with pytest.raises(TypeError, match=r"Write class Late\(TrainerMixin, Trainer\)"):

        class Late(hf.Trainer, hf.TrainerMixin):
            pass

    with pytest.raises(TypeError, match=r"got 'num_workers'.*TrainingArguments"):
        hf.SlabTrainer(loader_options={"num_workers": 2})
    with pytest.raises(ValueError, match="on_error must be"):
        hf.SlabTrainer(loader_options={"on_error": "ignore"})
