"""Makes a resume under Lightning exact, for every kind of checkpoint that it saves.

Lightning has no hook for a loader and tells it little, so its fit loop is found on the call stack. It also
miscounts after an epoch that was cut short, so the loop's counters are set right here. Every private name of
Lightning is in this file.
"""

import dataclasses
import datetime
import pickle
import sys
import weakref
from typing import Any, NamedTuple

from slabloader import messages
from slabloader.loader import hooks
from slabloader.loader.dataloader import DataLoader
from slabloader.loader.hooks import MOST_HELD, Checkpoint, Saved, is_in_mid_epoch, is_stateful, seal, verify
from slabloader.torch_internals import distributed_store

_FRAMES_SEARCHED = 16  # The fit loop is ten calls above iter(), and a subclass may add some.
_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_OTHER_RANKS_TIMEOUT = datetime.timedelta(seconds=60)
_OR_AFRESH = (
    "start the loader afresh, by having on_load_checkpoint delete "
    'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]'
)
_ENDED_EARLY = (
    "Lightning has ended the first epoch after the resume before its last batch, so going on would leave out "
    f"samples. Resume from a checkpoint of every_n_train_steps, or {_OR_AFRESH}."
)


class _Resume(NamedTuple):
    step: int  # So many batches had been trained on.
    refused: int  # So many had been turned down by on_train_batch_start, which ends an epoch.
    saved: Saved


@dataclasses.dataclass
class _Notes:
    """What is remembered about one loader."""

    resume: _Resume | None = None
    passed_on: Any = None  # Lightning has given it this state, which waits for its iter().
    # Its batches less the steps, when the epoch began. Any more since then have not been trained on.
    lead: int | None = None


# Each fit loop has the step of its latest checkpoint, and how many states were gathered at that step.
_gathered: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()


def _calling_loop() -> tuple[Any, str]:
    """The fit loop and its method, if that is the caller, rather than a callback or a validation loop."""
    frame: Any = sys._getframe(2)
    through_its_loaders = False
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PACKAGES) and not module.endswith(".fetchers"):
            if module.endswith(".combined_loader"):
                through_its_loaders = True
            elif through_its_loaders and module.endswith((".fit_loop", ".training_epoch_loop")):
                return frame.f_locals["self"].trainer.fit_loop, frame.f_code.co_name
            else:
                break
        frame = frame.f_back
    return None, ""


class LightningHooks(hooks.Hooks):
    def before_iter(self, loader: Any) -> None:
        loop, method = _calling_loop()
        if loop is not None:
            _before_iter(loader, loop, method)

    def checkpoint(self, loader: Any) -> dict[str, Any] | None:
        loop, method = _calling_loop()
        return _checkpoint(loader, loop) if method == "on_save_checkpoint" else None

    def load(self, loader: Any, state: Any) -> bool:
        """Lightning loads only some checkpoints' states, so the iter() that follows loads them all."""
        if _calling_loop()[1] != "_load_combined_loader_states":
            return False
        hooks.notes(loader, _Notes).passed_on = state
        return True


def _before_iter(loader: Any, loop: Any, method: str) -> None:
    hooks.expect_read_ahead(loader)
    notes = hooks.notes(loader, _Notes)
    # A fetcher without `batches` lets each step take as many as it likes.
    if method in ("setup_data", "on_run_start") and hasattr(loop._data_fetcher, "batches"):
        notes.lead = hooks.stats_of(loader).batches - _step(loop)
    if method == "setup_data":
        notes.resume = None
        if _is_resuming(loop):
            try:
                _resume(loop)
            except BaseException:
                loop._data_fetcher = None  # Its teardown would raise an error of its own in place of this.
                raise
        if (saved := hooks.unapplied(loader)) is not None:
            notes.resume = _Resume(_step(loop), _refused(loop), saved)
    elif method == "on_run_start" and (resume := notes.resume) is not None:
        # Lightning may have read ahead from the last iterator, and now drops that batch.
        saved = _unused_state(loader, loop)
        if saved is not None and not is_in_mid_epoch(saved.own):
            hooks.apply_again(loader, saved)
            return
        notes.resume = None
        if saved is not None and hooks.unapplied(loader) is saved and loop._data_fetcher.done:
            # Another of the combined loaders has ended the epoch before this one was asked for a batch.
            hooks.apply_again(loader, saved, as_finished=True)
        elif resume.refused == _refused(loop) and _was_left_early(loader, loop, saved):
            raise RuntimeError(_ENDED_EARLY)


def _is_resuming(loop: Any) -> bool:
    """Lightning has said so in three ways: since 2.5.3, since 2.5.0, and before."""
    names = "is_resuming", "_loaded_from_state_dict", "restarting"
    return next(bool(getattr(loop, name)) for name in names if hasattr(loop, name))


def _was_left_early(loader: Any, loop: Any, unused: Saved | None) -> bool:
    position = hooks.position(loader)
    if position is None or hooks.unapplied(loader) is not None or len(loop._combined_loader.flattened) > 1:
        return False
    if unused is not None:  # It took no step, which is right only if the rest of that epoch held no batch.
        epoch = unused.own["epoch"]
        return bool(position.samples > epoch["samples"] and epoch["position"] < loop.max_batches)
    return not position.is_finished and position.batches < loop.max_batches


def _step(loop: Any) -> int:
    return int(loop.epoch_loop.batch_progress.total.processed)


def _refused(loop: Any) -> int:
    total = loop.epoch_loop.batch_progress.total
    return int(total.ready - total.started)


def _unused_state(loader: Any, loop: Any) -> Saved | None:
    """The state that was resumed from, while no batch has been trained on since."""
    resume = hooks.notes(loader, _Notes).resume
    return resume.saved if resume and resume.step == _step(loop) else None


def _resume(loop: Any) -> None:
    """Loads every state at the first iter() of any of the loop's loaders, and has the loop agree."""
    loaders = [each for each in loop._combined_loader.flattened if is_stateful(each)]
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if states and len(states) != len(loaders):
        raise ValueError(
            f"The checkpoint has the states of {len(states)} training loaders, and {len(loaders)} here keep "
            f"a state. Build the loaders as they were, or {_OR_AFRESH}."
        )
    ours = {}
    for at, loader in enumerate(loaders):
        if isinstance(loader, DataLoader):
            notes = hooks.notes(loader, _Notes)
            state, notes.passed_on = states[at] if states else notes.passed_on, None
            if state:
                verify(state)
                ours[loader] = state
    if not ours:
        return
    goes_on = any(map(is_in_mid_epoch, ours.values()))
    if goes_on and states:  # Lightning has passed over the other loaders' states too.
        for loader, state in zip(loaders, states, strict=True):
            if loader not in ours:
                loader.load_state_dict(state)
    reload_every = loop.trainer.reload_dataloaders_every_n_epochs
    if goes_on or not reload_every or loop.epoch_progress.total.started % reload_every:
        for loader, state in ours.items():
            # It counts the steps of an epoch itself, and with more ranks would end this one early.
            hooks.load(loader, state, _OR_AFRESH, may_reshard=not goes_on)
    if goes_on:
        _reopen_epoch(loop)
        _mark_cycled(loop, ours)
    else:
        _close_epoch(loop)


def _batches_done(loop: Any) -> int:
    return int(loop.epoch_loop.batch_progress.current.processed)


def _is_counted(loop: Any) -> bool:
    """Whether the loop takes the epoch that it began last for done."""
    epochs = loop.epoch_progress.current
    return not _is_at_a_batchs_end(loop) and bool(epochs.processed >= epochs.started)


def _is_at_a_batchs_end(loop: Any) -> bool:
    batches = loop.epoch_loop.batch_progress.current
    return bool(batches.started == batches.processed > batches.completed)


def _set_epochs(loop: Any, begun: int, processed: int, completed: int, restarting: bool) -> None:
    for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
        epochs.ready = epochs.started = begun
        epochs.processed, epochs.completed = processed, completed
    # The fit loop's own setter would say yes whenever there is a max_steps.
    loop._restarting = loop.epoch_loop.restarting = restarting


def _reopen_epoch(loop: Any) -> None:
    """Lightning counts an epoch that was cut short as done, and a last batch that failed as trained on."""
    is_counted = _is_counted(loop)
    if _batches_done(loop) or not is_counted:  # Otherwise it has yet to begin this epoch.
        done = loop.epoch_progress.current.processed - is_counted
        _set_epochs(loop, done + 1, done, done, restarting=True)
        loop.epoch_loop.batch_progress.is_last_batch = False


def _close_epoch(loop: Any) -> None:
    """Has a whole epoch follow, where Lightning would run one of a single batch or count this one twice."""
    epochs, steps = loop.epoch_progress.current, loop.epoch_loop
    if _is_at_a_batchs_end(loop):  # Lightning too skips what was left of this epoch's hooks.
        done = epochs.processed + 1
        steps.batch_progress.increment_completed()
        steps._batches_that_stepped += 1
    elif _is_counted(loop):
        done = epochs.processed
    else:  # It has yet to end a validation, and then the epoch.
        return
    # It counts reloads from `completed` as that stands now, and then adds the one that is missing.
    every = loop.trainer.reload_dataloaders_every_n_epochs
    _set_epochs(loop, done, done, done - bool(every and done % every), restarting=False)


def _mark_cycled(loop: Any, states: dict[Any, Any]) -> None:
    """Lightning does not save which combined loaders have run out, by which an epoch of no length ends.

    Its iterator clears those marks after our iter(), so they are set as it first fetches.
    """
    combined, done = loop._combined_loader, _batches_done(loop)
    cycled = [
        at
        for at, loader in enumerate(combined.flattened)
        if loader in states and is_in_mid_epoch(states[loader]) and states[loader]["epoch"]["position"] < done
    ]

    def mark() -> None:
        vars(loop.epoch_loop).pop("_on_before_fetch", None)
        while cycled:
            combined._iterator._consumed[cycled.pop()] = True

    def mark_and_fetch() -> None:
        mark()
        type(loop.epoch_loop)._on_before_fetch(loop.epoch_loop)

    if combined._mode == "max_size_cycle" and len(combined.flattened) > 1:
        loop._data_fetcher._start_profiler = mark
        # Under limit_train_batches it fetches nothing ahead, and the epoch's start puts this in that place.
        loop.epoch_loop._on_before_fetch = mark_and_fetch


def _checkpoint(loader: Any, loop: Any) -> dict[str, Any]:
    """On rank 0 the result holds the state of every rank."""
    if saved := hooks.unapplied(loader) or _unused_state(loader, loop):
        return saved.as_given()
    progress = loop.epoch_loop.batch_progress
    begun, fetcher = progress.current.ready, loop._data_fetcher
    if hasattr(fetcher, "batches"):  # A step is not `ready` until its batch is on the device.
        begun = max(begun, fetcher.fetched - len(fetcher.batches))
    in_a_step = progress.current.processed < begun  # A resume repeats that step.
    is_over = not in_a_step and (progress.is_last_batch or progress.current.ready >= loop.max_batches)
    if is_over:  # It may have been ended by limit_train_batches.
        hooks.finish_prefetched(loader)
    held = int(in_a_step)
    if (lead := hooks.notes(loader, _Notes).lead) is not None:
        held = min(max(hooks.stats_of(loader).batches - _step(loop) - lead, 0), MOST_HELD)
    return _with_other_ranks(hooks.save(loader, Checkpoint(bool(is_over), held)), loop)


def _with_other_ranks(state: dict[str, Any], loop: Any) -> dict[str, Any]:
    """On rank 0, adds the states that the other ranks give for the same checkpoint.

    They come through the process group's store, where a rank that is missing costs a timeout. A
    collective would hang. Keys are named by step, so the ranks agree again after such a miss.
    """
    world_size, rank = messages.distributed()
    if world_size == 1 or (store := distributed_store()) is None:
        return state
    step, count = _gathered.get(loop, (None, 0))
    _gathered[loop] = step, count = _step(loop), count + 1 if step == _step(loop) else 0
    prefix = f"slabloader/checkpoint/{step}/{count}"
    if rank:
        store.set(f"{prefix}/{rank}", pickle.dumps(state))
        return state
    keys = [f"{prefix}/{other}" for other in range(1, world_size)]
    try:
        store.wait(keys, _OTHER_RANKS_TIMEOUT)
    except RuntimeError:
        messages.warn(
            "Not every rank saved this checkpoint, so it holds rank 0's loader state alone. After a resume "
            "from it, the other ranks get other augmentations, or an error. Call save_checkpoint on every "
            "rank."
        )
        return state
    others = [pickle.loads(store.get(key)) for key in keys]
    for key in keys:
        store.delete_key(key)
    return seal({**state, "other_ranks": others})
