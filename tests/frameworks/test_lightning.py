import datetime

import pytest
import torch

from slabloader import Collator, DataLoader
from slabloader.integrations import lightning
from tests.frameworks.data import WORKER_OPTIONS, Augmented, Stream, options_of, plain
from tests.frameworks.ranks import in_ranks, own_rank, run_in_ranks

TorchLoader = torch.utils.data.DataLoader

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def shuffled(kind=DataLoader, length=7, seed=None, **arguments):
    def make():
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return kind(Augmented(length), batch_size=2, shuffle=True, generator=generator, **arguments)

    return make


def validation():
    return DataLoader(Augmented(2), batch_size=2, generator=torch.Generator())


def same_weights(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


@pytest.mark.parametrize("ranks", [1, 2])
def test_fit_equals_torchs(lit, ranks):
    def check():
        for workers in WORKERS.values() if ranks == 1 else [WORKERS["persistent"]]:
            expected = lit.fit(shuffled(TorchLoader, **workers), validation, max_epochs=2)
            for make in (shuffled(**workers), shuffled(TorchLoader, collate_fn=Collator(), **workers)):
                found = lit.fit(make, validation, max_epochs=2)
                assert found.seen == expected.seen
                assert len(found.seen) == 8 // ranks
                assert same_weights(found, expected)

    run_in_ranks(ranks, check)


@pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders")
@in_ranks(2)
def test_arguments_survive_rebuilding(lit):
    def make():
        return DataLoader(Augmented(8, bad={3}), batch_size=2, num_workers=1, device="cpu", **WORKER_OPTIONS)

    def assert_rebuilt(loader, batches):
        assert type(loader) is DataLoader
        assert options_of(loader) == WORKER_OPTIONS and loader.device == "cpu"
        assert len(loader) == len(batches) == 2
        assert all("stamp" in batch and 3 not in batch["index"] for batch in batches)

    # Lightning records the arguments of a loader made in a hook, and guesses those of any other.
    made = make()
    for source in (make, lambda: made):
        trainer, model = lit.trainer(max_epochs=1), lit.ValidatedModel(source, source)
        trainer.fit(model)
        assert_rebuilt(trainer.train_dataloader, model.validated)
        assert len(trainer.train_dataloader.bad_samples) == (3 in trainer.train_dataloader.sampler)
        model.validated.clear()
        trainer.validate(model, verbose=False)
        assert_rebuilt(trainer.val_dataloaders, model.validated)
        predictions = trainer.predict(model)
        assert_rebuilt(trainer.predict_dataloaders, predictions)


@in_ranks(2)
def test_fabric_keeps_the_arguments(lit):
    fabric = lit.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    epochs = {}
    for kind, options in ((TorchLoader, {}), (DataLoader, WORKER_OPTIONS)):
        loader = fabric.setup_dataloaders(shuffled(kind, seed=1, num_workers=2, **options)())
        batches = [*loader, *loader]
        epochs[kind] = list(map(plain, batches))
    assert epochs[DataLoader] == epochs[TorchLoader]
    assert len(batches) == 4
    assert all("stamp" in batch for batch in batches)
    assert options_of(loader) == WORKER_OPTIONS


def assert_resumes(lit, folder, make, places, make_validation=None, **arguments):
    """Each checkpoint, loaded by a program with other seeds, goes on as the run that saved it did."""
    saver = lit.SaveEverywhere(folder)
    unbroken = lit.fit(make, make_validation, callbacks=[saver], **arguments)
    for hook, step in places:
        resumed = lit.fit(make, make_validation, seed=99, resume=saver.saved[hook, step], **arguments)
        assert resumed.seen == unbroken.seen[step:], f"saved after {hook} {step}"
        assert same_weights(resumed, unbroken)
    return unbroken


def around(length):
    """In mid-epoch, at an epoch's last batch and its end, and in a later epoch."""
    return [("batch", 1), ("batch", length - 1), ("batch", length), ("epoch", length), ("batch", length + 1)]


@pytest.mark.parametrize(
    ("ranks", "workers", "limit"),
    [
        *((1, workers, limit) for workers in ("no workers", "persistent") for limit in (None, 3)),
        (1, "workers", 3),
        (2, "no workers", None),
        (2, "one worker", None),
        (2, "persistent", 3),
    ],
)
def test_resume(lit, tmp_path, ranks, workers, limit):
    def check():
        make = shuffled(length=9 * ranks, **WORKERS.get(workers, {"num_workers": 1}))
        assert_resumes(lit, tmp_path, make, around(limit or 5), max_epochs=2, limit_train_batches=limit)

    run_in_ranks(ranks, check)


@pytest.mark.parametrize("workers", WORKERS)
@in_ranks(1)
def test_resume_of_a_stream_without_a_length(lit, tmp_path, workers):
    def make():
        return DataLoader(Stream(7), batch_size=2, **WORKERS[workers])

    assert_resumes(lit, tmp_path, make, around(4), max_epochs=2)


@pytest.mark.parametrize("stream", [False, True])
@in_ranks(1)
def test_resume_around_validation(lit, tmp_path, stream):
    def make():
        dataset, generator = Stream(7) if stream else Augmented(7), torch.Generator().manual_seed(1)
        return DataLoader(dataset, batch_size=2, shuffle=not stream, num_workers=1, generator=generator)

    places = [("batch", 2), ("validation", 2), ("batch", 4), ("validation", 4), ("epoch", 4)]
    assert_resumes(lit, tmp_path, make, places, validation, max_epochs=2, val_check_interval=2)


@in_ranks(1)
def test_resume_of_two_loaders_with_their_own_generators(lit, tmp_path):
    def make():
        return [shuffled(length=length, seed=length, num_workers=1)() for length in (7, 5)]

    assert_resumes(lit, tmp_path, make, [("batch", 3), ("epoch", 4)], max_epochs=2)


@in_ranks(1)
def test_resume_with_max_steps(lit, tmp_path):
    assert_resumes(lit, tmp_path, shuffled(seed=1, num_workers=1), around(4)[1:4], validation, max_steps=10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_from_a_resumed_runs_checkpoints(lit, tmp_path, ranks):
    def make():
        return DataLoader(Stream(7), batch_size=2)

    def check():
        first, second = lit.SaveEverywhere(tmp_path / "first"), lit.SaveEverywhere(tmp_path / "second")
        unbroken = lit.fit(make, callbacks=[first], max_epochs=3)
        lit.fit(make, seed=5, resume=first.saved["batch", 1], callbacks=[second], max_epochs=3)
        for hook, step in [("batch", 2), ("epoch", 4), ("batch", 7)]:
            resumed = lit.fit(make, seed=9, resume=second.saved[hook, step], max_epochs=3)
            assert resumed.seen == unbroken.seen[step:]

    run_in_ranks(ranks, check)


@pytest.mark.filterwarnings("ignore:`.fit.ckpt_path=None.` was called without a model")
@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint available")
@pytest.mark.parametrize(
    ("kinds", "workers"),
    [([Augmented], 0), ([Stream], 0), ([Stream], 1), ([Augmented, Augmented], 1)],
)
@in_ranks(1)
def test_no_batch_is_lost_when_a_step_or_the_dataset_fails(lit, tmp_path, kinds, workers):
    def loaders(bad=()):
        *others, last = kinds
        each = [*(kind(9) for kind in others), last(9, bad)]
        return lambda: [DataLoader(dataset, 2, num_workers=workers) for dataset in each]

    unbroken, path = lit.fit(loaders(), max_epochs=1), tmp_path / "on_exception.ckpt"
    failures = lit.FailInStep(2), lit.FailInStep(4), lit.FailInTransfer(4)
    for bad, *failing in [({6},), *(((), failure) for failure in failures)]:
        with pytest.raises((OSError, ZeroDivisionError)):
            lit.fit(loaders(bad), callbacks=[*failing, lit.OnExceptionCheckpoint(tmp_path)], max_epochs=1)
        done = torch.load(path, weights_only=True)["global_step"]
        assert lit.fit(loaders(), seed=9, resume=path, max_epochs=1).seen == unbroken.seen[done:] != []
        path.unlink()  # or the next fit would resume from it


@pytest.mark.filterwarnings("ignore:`.fit.ckpt_path=None.` was called without a model")
@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint available")
@pytest.mark.parametrize("workers", [0, 1])
@in_ranks(1)
def test_a_step_that_failed_gets_its_batch_again(lit, tmp_path, workers):
    make = shuffled(num_workers=workers)
    with pytest.raises(ZeroDivisionError):
        lit.fit(make, callbacks=[lit.FailInStep(2), lit.OnExceptionCheckpoint(tmp_path)], max_epochs=2)
    resumed = lit.fit(make, seed=9, resume=tmp_path / "on_exception.ckpt", max_epochs=2)
    assert resumed.seen == lit.fit(make, max_epochs=2).seen[2:]


@in_ranks(1)
def test_later_epochs_follow_a_resumed_one_that_had_nothing_left(lit, tmp_path):
    def make():
        return DataLoader(Augmented(8, bad={2, 3}), 2, on_error="skip", max_bad_fraction=0.5)

    assert_resumes(lit, tmp_path, make, [("batch", 3)], max_epochs=3)


@in_ranks(1)
def test_a_loader_that_is_not_due_for_a_reload_goes_on(lit, tmp_path):
    arguments = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 2}
    assert_resumes(lit, tmp_path, shuffled(seed=1), [("epoch", 4)], **arguments)


@in_ranks(1)
def test_another_dataset_is_refused_with_a_way_on(lit, tmp_path):
    saver, arguments = lit.SaveEverywhere(tmp_path), {"max_epochs": 2, "val_check_interval": 0.5}
    lit.fit(shuffled(), validation, callbacks=[saver], **arguments)
    for place in [("batch", 1), ("batch", 4), ("validation", 4), ("epoch", 4)]:
        with pytest.raises(ValueError, match=r"length is 7.*on_load_checkpoint"):
            lit.fit(shuffled(length=8), validation, resume=saver.saved[place], **arguments)
    checkpoint = torch.load(path := saver.saved["epoch", 4], weights_only=True)
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, path)
    resumed = lit.fit(shuffled(length=8), validation, resume=path, **arguments)
    assert sorted(index for batch in resumed.seen for index in batch["index"]) == list(range(8))


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 9}], ids=["epochs", "steps"])
@in_ranks(1)
def test_a_loader_that_is_due_for_a_reload_may_be_another(lit, tmp_path, limit):
    saver, arguments = lit.SaveEverywhere(tmp_path), {"reload_dataloaders_every_n_epochs": 1, **limit}
    lit.fit(shuffled(), callbacks=[saver], **arguments)
    for place in [("batch", 4), ("epoch", 4)]:
        resumed = lit.fit(shuffled(length=10), resume=saver.saved[place], **arguments)
        assert sorted(index for batch in resumed.seen for index in batch["index"]) == list(range(10))


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`, callbacks")
@in_ranks(1)
def test_lightnings_own_checkpoints(lit, tmp_path):
    unbroken = lit.fit(shuffled(), max_epochs=2)
    lit.fit(shuffled(), callbacks=[lit.ModelCheckpoint(tmp_path, "end")], max_epochs=1)
    path = tmp_path / "end.ckpt"
    (state,) = torch.load(path, weights_only=True)["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert state["epoch"]["finished"]
    assert lit.fit(shuffled(), seed=9, resume=path, max_epochs=2).seen == unbroken.seen[4:]
    assert len(lit.fit(shuffled(TorchLoader), resume=path, max_epochs=2).seen) == 4


def by_epoch():
    """Its order shows which epoch Lightning takes it to be."""
    dataset = Augmented(5)
    return DataLoader(dataset, 2, sampler=torch.utils.data.DistributedSampler(dataset, 1, 0))


def plain_validation():
    return DataLoader([0], generator=torch.Generator())


def unsized():
    return DataLoader(Stream(5), 2)


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    ("make", "make_validation"), [(by_epoch, None), (by_epoch, plain_validation), (unsized, None)]
)
@in_ranks(1)
def test_a_run_that_max_steps_stopped_goes_on_exactly(lit, tmp_path, make, make_validation, limit):
    """In mid-epoch, at an epoch's end, and then once more, from each checkpoint of the last step."""
    unbroken = lit.fit(make, make_validation, **limit)
    for stops in ([2, 6], [3, 5]):
        for hook in ("batch", "epoch", "end"):
            seen, path = [], None
            for stop in stops:
                saver = lit.SaveEverywhere(tmp_path / f"{hook}-{stop}")
                seen += lit.fit(make, make_validation, resume=path, callbacks=[saver], max_steps=stop).seen
                path = saver.saved[hook, stop]
            last = lit.fit(make, make_validation, seed=9, resume=path, **limit)
            assert seen + last.seen == unbroken.seen, (stops, hook)
            assert last.current_epoch == unbroken.current_epoch


@in_ranks(1)
def test_a_resumed_epoch_that_ends_early_is_an_error_unless_the_model_ends_it(lit, tmp_path, monkeypatch):
    saver = lit.SaveEverywhere(tmp_path)
    lit.fit(shuffled(), callbacks=[saver], max_steps=10)
    with monkeypatch.context() as patch:
        patch.setattr(lit.Model, "on_train_batch_start", lambda self, batch, at: -1 if at == 2 else None)
        assert len(lit.fit(shuffled(), resume=saver.saved["batch", 1], max_epochs=2).seen) == 3
    monkeypatch.setattr(lightning, "_close_epoch", lambda loop: None)  # as a Lightning that counts otherwise
    with pytest.raises(RuntimeError, match="would leave out samples"):
        lit.fit(shuffled(), resume=saver.saved["epoch", 4], max_steps=10)


@pytest.mark.filterwarnings("ignore:`.fit.ckpt_path=None.` was called without a model")
@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint available")
@in_ranks(1)
def test_a_streams_last_batch_that_failed_on_its_way_comes_again(lit, tmp_path):
    def make():
        return DataLoader(Stream(9), 2)

    callbacks = [lit.FailInTransfer(4), lit.OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(ZeroDivisionError):
        lit.fit(make, validation, callbacks=callbacks, max_epochs=2)
    resumed = lit.fit(make, validation, resume=tmp_path / "on_exception.ckpt", max_epochs=2)
    assert resumed.seen == lit.fit(make, validation, max_epochs=2).seen[4:]


@pytest.mark.parametrize("limit", [None, 20])
@in_ranks(1)
def test_combined_loaders_without_a_length_end_their_epoch_as_they_would_have(lit, tmp_path, limit):
    def make():
        return [
            DataLoader(each, 2, num_workers=1, generator=torch.Generator()) for each in (Stream(5), Stream(9))
        ]

    places = [("batch", 2), ("batch", 3), ("batch", 4)]
    assert_resumes(lit, tmp_path, make, places, max_epochs=1, limit_train_batches=limit)


@in_ranks(1)
def test_a_combined_loader_starts_over_when_another_ends_the_resumed_epoch_at_once(lit, tmp_path):
    def make():
        return [DataLoader(Stream(size), 2, num_workers=1, generator=torch.Generator()) for size in (9, 5)]

    assert_resumes(lit, tmp_path, make, [("epoch", 5)], max_epochs=2, limit_train_batches=20)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch ended")
@in_ranks(1)
def test_a_checkpoint_of_torchs_loader_loads(lit, tmp_path):
    saver = lit.SaveEverywhere(tmp_path)
    lit.fit(shuffled(TorchLoader), callbacks=[saver], max_epochs=2)
    for place in around(4):
        ours, torchs = (
            lit.fit(shuffled(kind), resume=saver.saved[place], max_epochs=2)
            for kind in (DataLoader, TorchLoader)
        )
        assert ours.seen == torchs.seen != []


@in_ranks(2)
def test_a_checkpoint_on_one_rank_alone_does_not_hang(lit, tmp_path, caplog):
    class DumpAlone(lit.SaveEverywhere):
        def on_train_batch_end(self, trainer, *arguments):
            if trainer.global_step == 1 and own_rank() == 0:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(lightning, "_OTHER_RANKS_TIMEOUT", datetime.timedelta(milliseconds=50))
                    trainer.fit_loop.state_dict()
            elif trainer.global_step > 1:
                super().on_train_batch_end(trainer, *arguments)

    saver, make = DumpAlone(tmp_path), shuffled(length=16)
    unbroken = lit.fit(make, callbacks=[saver], max_epochs=1)
    assert caplog.text.count("Not every rank saved") == (own_rank() == 0)
    assert lit.fit(make, seed=9, resume=saver.saved["batch", 2], max_epochs=1).seen == unbroken.seen[2:]
