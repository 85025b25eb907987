import io

import psutil
import pytest
import torch

from slabloader import Collator, DataLoader, install, report, uninstall
from tests.frameworks.data import (
    OPTIONS,
    WORKER_OPTIONS,
    Augmented,
    Stream,
    listed,
    options_of,
    plain,
    seed_all,
)
from tests.frameworks.ranks import in_ranks, own_rank, run_in_ranks
from tests.leaks import wait_until
from tests.loader.datasets import StatefulSampler

TorchLoader = torch.utils.data.DataLoader

MODES = {
    "sharded": {},
    "split": {"split_batches": True},
    "seedable": {"use_seedable_sampler": True, "data_seed": 3},
    "dispatched": {"dispatch_batches": True},
    "stream, dispatched": {},
    "stream, sharded": {"dispatch_batches": False},
}


def make(kind, mode="sharded", seed=0, **arguments):
    seed_all(seed + own_rank())
    if mode.startswith("stream"):
        return kind(Stream(16), batch_size=2, **arguments)
    return kind(Augmented(14), batch_size=2, shuffle=True, **arguments)


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_equal_torchs_in_every_mode(hf, ranks, caplog):
    def run(prepared, accelerator):
        batches, skipping = [*prepared, *prepared], accelerator.skip_first_batches(prepared, 1)
        return [*batches, *skipping, *hf.skip_first_batches(skipping, 2)], skipping

    def check():
        for mode, configuration in MODES.items():
            accelerator = hf.accelerator(**configuration)
            has_workers = mode == ("sharded" if ranks == 2 else "stream, dispatched")  # forks are slow
            workers, options = {"num_workers": int(has_workers)}, WORKER_OPTIONS if has_workers else OPTIONS
            expected, _ = run(accelerator.prepare(make(TorchLoader, mode, **workers)), accelerator)
            plug_in = accelerator.prepare(make(TorchLoader, mode, **workers, collate_fn=Collator()))
            assert listed(run(plug_in, accelerator)[0]) == listed(expected), mode

            prepared = hf.prepare(accelerator, make(DataLoader, mode, **workers, **options))
            found, skipping = run(prepared, accelerator)
            assert listed(found) == listed(expected), mode
            assert all("stamp" in batch for batch in found), mode
            for each in (prepared, skipping):
                assert isinstance(each, DataLoader)
                assert options_of(each).items() >= options.items()
        assert not [record for record in caplog.records if record.name == "slabloader"]

    run_in_ranks(ranks, check)


@in_ranks(2)
def test_bad_samples_are_replaced_and_metrics_are_gathered(hf):
    accelerator = hf.accelerator()
    loader = DataLoader(Augmented(11, bad={2, 3}), batch_size=2, num_workers=1, **WORKER_OPTIONS)
    with hf.prepare(accelerator, loader) as prepared:
        assert accelerator.prepare(prepared) is hf.prepare(accelerator, prepared) is prepared
        gathered = torch.cat([accelerator.gather_for_metrics(batch["index"]) for batch in prepared])
        assert len(gathered) == 11
        assert set(gathered.tolist()) == set(range(11)) - {2, 3}
        assert [record.index for record in prepared.bad_samples] == [[], [2, 3]][own_rank()]
        assert prepared.stats()["batches"] == len(prepared) == 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_dict_leaves_out_the_batch_that_accelerate_holds(hf, ranks):
    def steps(prepared, epochs):
        for _ in range(epochs):
            for batch in prepared:
                yield {**plain(batch), "dropout": torch.rand(()).item()}

    def check():
        for mode, workers in [("sharded", 0), ("sharded", 1), ("seedable", 0), ("stream, sharded", 0)]:
            accelerator = hf.accelerator(**MODES[mode])
            prepared = hf.prepare(accelerator, make(DataLoader, mode, num_workers=workers))
            unbroken, states = [], []
            for step in steps(prepared, 3):
                unbroken.append(step)
                torch.save(prepared.state_dict(), stored := io.BytesIO())
                states.append(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
            length = len(unbroken) // 3
            for done in (1, length - 1, length, length + 1):
                resumed = hf.prepare(accelerator, make(DataLoader, mode, seed=9, num_workers=workers))
                resumed.load_state_dict(states[done - 1])
                assert resumed.state_dict() == states[done - 1]
                found = list(steps(resumed, 3 - (done - 1) // length))
                assert found == unbroken[done:], (mode, workers, done)

    run_in_ranks(ranks, check)


@pytest.mark.parametrize("workers", [0, 1])
@in_ranks(1)
def test_a_look_after_a_load_loses_nothing(hf, workers):
    accelerator = hf.accelerator()
    prepared = accelerator.prepare(make(DataLoader, num_workers=workers))
    unbroken, states = zip(*((plain(batch), prepared.state_dict()) for batch in prepared), strict=True)
    resumed = accelerator.prepare(make(DataLoader, seed=9, num_workers=workers))
    resumed.load_state_dict(states[1])
    assert plain(next(iter(resumed))) == unbroken[2]
    assert listed(resumed) == list(unbroken[2:])


@in_ranks(1)
def test_a_dispatched_stream_resumes_on_one_rank(hf):
    prepared = hf.prepare(hf.accelerator(), make(DataLoader, "stream"))
    unbroken, states = zip(*((plain(batch), prepared.state_dict()) for batch in prepared), strict=True)
    for done in (1, 7, 8):
        resumed = hf.prepare(hf.accelerator(), make(DataLoader, "stream", seed=9))
        resumed.load_state_dict(states[done - 1])
        assert listed(resumed) == list(unbroken[done:])


@in_ranks(1)
def test_which_epoch_follows_the_last_batch(hf):
    def lengths_after(state, epoch=None):
        resumed = hf.prepare(hf.accelerator(), make(DataLoader))
        resumed.load_state_dict(state)
        if epoch is not None:
            resumed.set_epoch(epoch)
        return [len(listed(resumed)), len(listed(resumed)), resumed.iteration]

    prepared = hf.prepare(hf.accelerator(), make(DataLoader))
    *_, inside = (prepared.state_dict() for _ in prepared)
    assert lengths_after(inside) == lengths_after(inside, epoch=0) == [0, 7, 2]
    assert lengths_after(prepared.state_dict()) == lengths_after(inside, epoch=1) == [7, 7, 3]


@in_ranks(1)
def test_the_state_of_an_unprepared_loader_is_refused(hf):
    loader = make(DataLoader)
    with pytest.raises(ValueError, match="the loader that prepare returns"):
        hf.prepare(hf.accelerator(), loader).load_state_dict(loader.state_dict())
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="the loader that prepare returns"):
        hf.prepare(hf.accelerator(), loader)


@pytest.mark.parametrize("workers", [0, 1])
@in_ranks(1)
def test_a_held_batchs_bad_samples_count_once(hf, workers):
    def prepared():
        seed_all(0)
        loader = DataLoader(Augmented(8, {5}), 2, num_workers=workers, on_error="skip")
        return hf.prepare(hf.accelerator(), loader)

    first, resumed = prepared(), prepared()
    unbroken, states = zip(*((plain(batch), first.state_dict()) for batch in first), strict=True)
    resumed.load_state_dict(states[1])
    assert listed(resumed) == list(unbroken[2:])


@pytest.mark.parametrize("workers", [0, 1])
@in_ranks(1)
def test_a_samplers_state_is_kept_across_dropped_batches_and_an_error(hf, workers):
    order = list(StatefulSampler(True))

    def prepared(bad):
        seed_all(0)
        options = {"num_workers": workers, "on_error": "skip", "max_bad_fraction": 0.3}
        loader = DataLoader(Augmented(14, bad), 2, sampler=StatefulSampler(True), **options)
        return hf.prepare(hf.accelerator(), loader)

    failing = prepared(order[4:10])
    with pytest.raises(RuntimeError, match="Too many"):
        listed(failing)
    state, resumed = failing.state_dict(), prepared(())
    assert state["loader"]["epoch"]["sampler"] is not None
    resumed.load_state_dict(state)
    assert [index for batch in listed(resumed) for index in batch["index"]] == order[2:]


@in_ranks(1)
def test_a_stream_with_too_many_bad_samples_at_its_end_loses_no_batch(hf):
    def prepared(limit):
        seed_all(0)
        loader = DataLoader(Stream(12, {1, 3}), 2, on_error="skip", max_bad_fraction=limit)
        return hf.prepare(hf.accelerator(), loader)

    expected, failing, found = listed(prepared(0.5)), prepared(0.1), []
    with pytest.raises(RuntimeError, match="Too many"):
        found.extend(map(plain, failing))
    state, resumed = failing.state_dict(), prepared(0.1)
    resumed.load_state_dict(state)
    assert [*found, *listed(resumed)] == expected


@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "max_bad_fraction": 0}])
@in_ranks(1)
def test_no_batch_is_lost_when_the_dataset_fails(hf, options):
    def prepared(bad):
        seed_all(0)
        return hf.prepare(hf.accelerator(), DataLoader(Augmented(14, bad), 2, **options))

    expected, failing, found = listed(prepared(())), prepared({6, 7}), []
    with pytest.raises((OSError, RuntimeError)):
        found.extend(map(plain, failing))
    state, resumed = failing.state_dict(), prepared(())
    resumed.load_state_dict(state)
    assert [*found, *listed(resumed)] == expected


@in_ranks(2)
def test_state_dict_is_refused_where_it_would_be_wrong(hf):
    prepared = hf.prepare(hf.accelerator(dispatch_batches=True), make(DataLoader))
    with pytest.raises(RuntimeError, match="Resume with skip_first_batches"):
        prepared.state_dict()


@in_ranks(1)
def test_accelerates_own_prepare_keeps_the_options_and_the_state(hf):
    accelerator = hf.accelerator()
    for prepare in (accelerator.prepare, accelerator.prepare_data_loader, hf.prepare_data_loader):
        prepared = prepare(loader := make(DataLoader, worker_init_fn=seed_all, **OPTIONS))
        batches = iter(prepared)
        assert "stamp" in next(batches) and options_of(prepared).items() >= OPTIONS.items()
        state, rest = prepared.state_dict(), listed(batches)
        (resumed := prepare(make(DataLoader, seed=9, **OPTIONS))).load_state_dict(state)
        assert listed(resumed) == rest and len(rest) == 6
        assert loader.worker_init_fn is prepared.base_dataloader.worker_init_fn is seed_all


@in_ranks(1)
def test_skipping_a_loader_that_was_not_prepared_drops_no_option(hf):
    assert len(listed(hf.skip_first_batches(make(DataLoader), 1))) == 6
    with pytest.raises(ValueError, match=r"without batch_transform\. Give it the loader that accelerator"):
        hf.skip_first_batches(make(DataLoader, batch_transform=dict), 1)


@in_ranks(1)
def test_what_else_prepare_is_given(hf):
    accelerator = hf.accelerator()
    with pytest.raises(TypeError, match="got Linear"):
        hf.prepare(accelerator, torch.nn.Linear(1, 1))
    expected = listed(make(TorchLoader))
    prepared = hf.prepare(accelerator, make(TorchLoader))
    assert listed(prepared) == expected
    assert prepared.stats()["batches"] == 7
    assert not isinstance(hf.skip_first_batches(accelerator.prepare(make(TorchLoader)), 1), DataLoader)


@in_ranks(1)
def test_worker_init_fn_runs_after_a_skip_and_workers_end_with_the_loader(hf):
    accelerator = hf.accelerator()
    loader = make(DataLoader, num_workers=1, persistent_workers=True, worker_init_fn=seed_all)
    skipping = hf.skip_first_batches(hf.prepare(accelerator, loader), 6)
    seed_all(0)
    first_sample = Augmented(1)[0]["x"].tolist()
    assert listed(skipping)[0]["x"][0] == first_sample
    assert psutil.Process().children()
    del skipping
    assert wait_until(lambda: not psutil.Process().children())


@in_ranks(1)
def test_skipping_batches_of_a_loader_that_may_have_dropped_some_is_refused(hf):
    accelerator = hf.accelerator()
    prepared = hf.prepare(accelerator, DataLoader(Augmented(8), 2, on_error="skip"))
    assert len(listed(accelerator.skip_first_batches(prepared, 0))) == 4
    with pytest.raises(ValueError, match='Or use on_error="replace"'):
        accelerator.skip_first_batches(prepared, 1)


@in_ranks(2)
def test_on_several_ranks_no_batch_is_dropped_so_skipping_is_exact(hf):
    accelerator = hf.accelerator()
    prepared = accelerator.prepare(DataLoader(Augmented(12, {0, 9}), 2, on_error="skip", max_bad_fraction=1))
    whole, rest = listed(prepared), listed(accelerator.skip_first_batches(prepared, 1))
    assert [batch["index"] for batch in rest] == [batch["index"] for batch in whole[1:]]


@pytest.fixture
def uninstalls():
    yield
    uninstall()


def test_under_install_skipping_is_refused_too(hf, uninstalls):
    def check():
        accelerator = hf.accelerator()
        install(on_error="replace")
        prepared = accelerator.prepare(TorchLoader(Augmented(8), 2))
        assert len(list(accelerator.skip_first_batches(prepared, 1))) == 3
        install(on_error="skip")
        assert len(list(prepared)) == 4
        with pytest.raises(ValueError, match="would repeat one for each"):
            list(accelerator.skip_first_batches(prepared, 1))

    run_in_ranks(1, check)


def test_under_install_a_prepared_drop_in_keeps_its_options_and_state(hf, uninstalls):
    def check():
        def prepared():
            return hf.prepare(hf.accelerator(), make(DataLoader, num_workers=1, **WORKER_OPTIONS))

        expected = listed(prepared())
        install(on_error="skip")
        iterator = iter(first := prepared())
        found, state = [plain(next(iterator))], first.state_dict()
        (resumed := prepared()).load_state_dict(state)
        assert [*found, *listed(resumed)] == expected
        assert options_of(resumed) == WORKER_OPTIONS
        assert (report()[-1]["accelerated"], report()[-1]["batches"]) == (True, 6)

    run_in_ranks(1, check)
