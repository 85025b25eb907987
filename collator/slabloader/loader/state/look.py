"""Tells a look at the data, after load_state_dict, from a loop that has trained and then broken off.

Both take some batches and call iter() again. After a look, the state must apply once more. After a loop,
the next epoch begins. The batches count as trained on once an optimizer has made a step, the loader has been
saved, or their epoch has ended or been followed by set_epoch. Failing those, an iter() from the same place
in the program is the next turn of a loop, and one from elsewhere shows a look.
"""

import gc
import sys
import traceback
import types
import weakref

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from slabloader.loader.progress import Epoch
from slabloader.loader.state.load import Saved

LONGEST_LOOK = 2  # More batches may be a loop that trains without torch's optimizers.
_MOST_TURNS = 16  # After so many, a loop that takes no more than a look each time has used up the state.

_UNCLEAR = (
    "An earlier iter() took {} batches from the loaded state, and was left. If that was a look at the data, "
    "call load_state_dict again, and the epoch goes on from the state. If they were trained on, call "
    "state_dict() once after them, and the next epoch begins."
)

CallStack = list[tuple[types.CodeType, int]]


def call_stack() -> CallStack:
    """Our own frames are left out, so that iter() and the first next() of a loop have the same stack."""
    return [
        (frame.f_code, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not str(frame.f_globals.get("__name__")).startswith("slabloader.")
    ]


class StepWatch:
    """Notes how many batches an epoch had given when an optimizer first made a step in its middle."""

    def __init__(self, epoch: Epoch) -> None:
        # Torch holds the hook, so that must hold neither this object nor the epoch.
        seen, reference = [False, 0], weakref.ref(epoch)

        def hook(*arguments: object) -> None:
            running = reference()
            seen[:] = True, seen[1] or (running.taken if running and not running.finished else 0)

        self._seen = seen
        weakref.finalize(self, register_optimizer_step_post_hook(hook).remove).atexit = False

    @property
    def has_stepped(self) -> bool:
        return bool(self._seen[0])

    def has_trained_on(self, epoch: Epoch) -> bool:
        """Whether the program went on with that epoch after a step."""
        return bool(self._seen[1]) and (epoch.finished or epoch.taken > self._seen[1])


class Applied:
    """A state that an iter() has applied, while that may yet turn out to have been a look."""

    def __init__(self, saved: Saved, epoch: Epoch, stack: CallStack, read_ahead: bool) -> None:
        self.saved, self.epoch, self._stack = saved, epoch, stack
        self._longest, self._turns, self._steps = LONGEST_LOOK + read_ahead, 0, StepWatch(epoch)

    def is_used_up(self, latest: Epoch | None, stack: CallStack) -> bool:
        """Answers for an iter() that was called from `stack`, and raises where that cannot be told."""
        epoch, told = self.epoch, self.epoch.order.epoch()
        if self._steps.has_stepped or latest is not epoch or epoch.finished:
            return True
        if epoch.resumed_at and told is not None and told > (epoch.start.sampler_epoch or 0):
            return True
        if stack == self._stack:
            return epoch.taken > self._longest or self._turns >= _MOST_TURNS
        if epoch.taken <= self._longest or _has_an_optimizer():
            return False
        if epoch.resumed_at:
            raise RuntimeError(_UNCLEAR.format(epoch.taken))
        return True  # Either way the next epoch is a whole one.

    def was_a_look(self, stack: CallStack) -> bool:
        """Is asked while the state is not used up. If it was no look, the loop gets its next epoch."""
        is_next_turn = stack == self._stack and self.epoch.taken > 0 and not self.epoch.failure
        self._turns += is_next_turn
        return not is_next_turn


def _has_an_optimizer() -> bool:
    """A program that has one would have made a step, had it trained. Torch keeps no list of them."""
    return any(issubclass(type(each), Optimizer) for each in gc.get_objects())
