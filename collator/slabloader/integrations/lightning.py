"""Lightning saves and loads the state of a `slabloader.DataLoader` by itself, and a resume is exact.

Between epochs the dataset or the batch size may change, and the loader then warns and starts afresh. In
mid-epoch that is a `ValueError`, and so is another number of ranks. A checkpoint from torch's loader loads,
and draws a new order. Lightning refuses to resume ours in mid-epoch with torch's loader.

In these cases Lightning 2.6 itself leaves out or repeats batches, as with torch's loader. The loader warns.

- With `max_steps` and no validation loop, or `check_val_every_n_epoch=None`, it runs an epoch of one batch
  after a checkpoint from an epoch's end. A checkpoint from `every_n_train_steps` avoids that.
- If the last batch of a stream with no length fails on its way to the device, a run with a validation loop
  resumes without that batch.
- It counts an epoch that `should_stop` or `max_steps` cut short as done.
- It does not save which of several combined loaders have run out.

Other limits:

- On several ranks, give the resumed run the same `seed_everything`, or it is told that the order differs.
- With `reload_dataloaders_every_n_epochs`, a loader that is due to be rebuilt starts afresh.
- Lightning saves rank 0's checkpoint alone, so rank 0 collects the other ranks' states. If one does not take
  part within 60 s, it warns. The others then resume with the right order and other augmentations.
- The wrapper from `fabric.setup_dataloaders` keeps every argument, but has no `stats()` or `state_dict()`.
"""

# Lightning has no hook for a loader and tells it little, so its fit loop is found on the call stack.

import datetime
import pickle
import sys
import weakref
from typing import Any

from slabloader import messages
from slabloader.loader import hooks
from slabloader.loader.hooks import MOST_HELD, Checkpoint, Runtime, is_in_mid_epoch, is_stateful, seal, verify
from slabloader.torch_internals import distributed_store

_FRAMES_SEARCHED = 16  # iter() is ten calls below the fit loop, and a subclass may add some
_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_OTHER_RANKS_TIMEOUT = datetime.timedelta(seconds=60)
_OR_BETWEEN_EPOCHS = (
    "resume from an epoch's end. To start this epoch afresh, have on_load_checkpoint delete "
    'checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]'
)

# For each loader: how many batches had been trained on at its resume, and the state that it was given.
_resumes: "weakref.WeakKeyDictionary[Any, tuple[int, Any]]" = weakref.WeakKeyDictionary()
# For each loader: its batches less the steps, when the epoch began. Any more since then are not trained on.
_leads: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
# For each fit loop: the step of the latest checkpoint, and how many states were gathered at that step.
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
    def before_iter(self, loader: Any, runtime: Runtime) -> None:
        loop, method = _calling_loop()
        if loop is not None:
            _before_iter(loader, runtime, loop, method)

    def checkpoint(self, loader: Any, runtime: Runtime) -> dict[str, Any] | None:
        loop, method = _calling_loop()
        return _checkpoint(loader, runtime, loop) if method == "on_save_checkpoint" else None

    def load(self, loader: Any, runtime: Runtime, state: Any) -> bool:
        loop, method = _calling_loop()
        if method != "_load_combined_loader_states":
            return False
        try:  # it counts the steps of an epoch itself, and with more ranks would end this one early
            runtime.load_state_dict(loader, state, _OR_BETWEEN_EPOCHS, may_reshard=False)
        except ValueError:
            verify(state)
            if is_in_mid_epoch(state):
                raise
            _load_between_epochs(loader, state)
        loaders = loop._combined_loader.flattened
        if (
            runtime.saved
            and is_in_mid_epoch(state)
            and len(loaders) > 1
            and not hasattr(loader.dataset, "__len__")
        ):
            messages.warn(
                "Lightning does not save which of several loaders have run out, and this one has no length. "
                "If one had, the rest of this epoch has more steps and repeats batches. Resume from an "
                "epoch's end."
            )
        return True


def _before_iter(loader: Any, runtime: Runtime, loop: Any, method: str) -> None:
    runtime.expect_read_ahead()
    # A fetcher without `batches` lets each step take as many as it likes.
    if method in ("setup_data", "on_run_start") and hasattr(loop._data_fetcher, "batches"):
        _leads[runtime] = runtime.stats.batches - _step(loop)
    if method == "setup_data":
        _resumes.pop(runtime, None)
        if _is_resuming(loop):
            _load_what_was_passed_over(loader, loop)
        if runtime.saved is not None:
            _resumes[runtime] = _step(loop), runtime.saved
    elif method == "on_run_start":  # it may have read ahead from the last iterator, and now drops that batch
        saved = _unused_state(runtime, loop)
        if saved is not None and not is_in_mid_epoch(saved.own):
            runtime.saved = saved
        elif _resumes.pop(runtime, None) and _was_left_early(runtime, loop, saved):
            messages.warn(
                "Lightning has ended the first epoch after the resume before its last batch, so samples "
                "were left out. It does so after some checkpoints. Those of every_n_train_steps resume "
                "whole."
            )


def _is_resuming(loop: Any) -> bool:
    """Lightning has said so in three ways: since 2.5.3, since 2.5.0, and before."""
    names = "is_resuming", "_loaded_from_state_dict", "restarting"
    return next(bool(getattr(loop, name)) for name in names if hasattr(loop, name))


def _was_left_early(runtime: Runtime, loop: Any, unused: Any) -> bool:
    if (
        (epoch := runtime.epoch) is None
        or runtime.saved is not None
        or len(loop._combined_loader.flattened) > 1
    ):
        return False
    if unused is not None:  # it took no step, which is right only if the rest of that epoch held no batch
        return bool(
            epoch.progress.samples > unused.own["epoch"]["samples"]
            and unused.own["epoch"]["position"] < loop.max_batches
        )
    return not epoch.finished and epoch.progress.batches < loop.max_batches


def _step(loop: Any) -> int:
    return int(loop.epoch_loop.batch_progress.total.processed)


def _unused_state(runtime: Runtime, loop: Any) -> Any:
    """The state that was resumed from, while no batch has been trained on since."""
    step, saved = _resumes.get(runtime, (None, None))
    return saved if step == _step(loop) else None


def _load_what_was_passed_over(loader: Any, loop: Any) -> None:
    """Between epochs Lightning loads no state, so the shuffle and the augmentations would start over."""
    states = loop._combined_loader_states_to_load
    loaders = [each for each in loop._combined_loader.flattened if is_stateful(each)]
    reload_every = loop.trainer.reload_dataloaders_every_n_epochs
    is_due_anew = reload_every and loop.epoch_progress.total.started % reload_every == 0
    if len(states) != len(loaders) or loader not in loaders:
        return
    state = states[loaders.index(loader)]
    if isinstance(state.get("epoch"), dict) and not state["epoch"].get("finished", True):
        messages.warn(
            "The checkpoint's epoch was cut short, as by max_steps or should_stop, and Lightning counts it "
            "as done. The rest of its samples are left out. To go on with them, resume from a checkpoint of "
            "a step."
        )
    if not is_due_anew:
        _load_between_epochs(loader, state)


def _load_between_epochs(loader: Any, state: Any) -> None:
    try:
        verify(state)
        others = [_as_finished(other) for other in state["other_ranks"]]
        hooks.runtime_of(loader).load_state_dict(loader, _as_finished({**state, "other_ranks": others}))
    except ValueError as error:  # between epochs, another dataset or batch size is no mistake
        messages.warn(f"The loader starts afresh, without its state from the checkpoint: {error}")


def _as_finished(state: dict[str, Any]) -> dict[str, Any]:
    """Lightning begins a new epoch, also where max_steps or an early stop cut the saved one short."""
    epoch = state["epoch"] and {**state["epoch"], "finished": True}
    return seal({**state, "epoch": epoch, "random_after_held_batch": {}})


def _checkpoint(loader: Any, runtime: Runtime, loop: Any) -> dict[str, Any]:
    """The state of every rank."""
    if saved := runtime.saved or _unused_state(runtime, loop):
        return saved.as_given()
    progress = loop.epoch_loop.batch_progress
    begun, fetcher = progress.current.ready, loop._data_fetcher
    if hasattr(fetcher, "batches"):  # a step is not `ready` until its batch is on the device
        begun = max(begun, fetcher.fetched - len(fetcher.batches))
    in_a_step = progress.current.processed < begun  # a resume repeats that step
    is_over = not in_a_step and (progress.is_last_batch or progress.current.ready >= loop.max_batches)
    if is_over:  # perhaps by limit_train_batches
        runtime.finish_prefetched()
    held = int(in_a_step)
    if runtime in _leads:
        held = min(max(runtime.stats.batches - _step(loop) - _leads[runtime], 0), MOST_HELD)
    return _with_other_ranks(runtime.state_dict(loader, Checkpoint(bool(is_over), held)), loop)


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
            "from it, the other ranks get other augmentations. Call save_checkpoint on every rank."
        )
        return state
    others = [pickle.loads(store.get(key)) for key in keys]
    for key in keys:
        store.delete_key(key)
    return seal({**state, "other_ranks": others})
