"""Runs a function in a fresh fork, and leaves nothing of it behind.

The parent must not run torch's operators: OpenMP's threads do not survive a fork.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
import traceback

_PATIENCE_S = 120
_EXIT_S, _UNLINK_S = 3, 1


class TrialFailed(Exception):
    pass


def in_fresh_process(function, *arguments):
    with _started(function, arguments) as result:
        return result()


def at_once(functions):
    """The results of functions that mostly sleep, each in a fork of its own."""
    with contextlib.ExitStack() as stack:
        return [result() for result in [stack.enter_context(_started(each, ())) for each in functions]]


@contextlib.contextmanager
def _started(function, arguments):
    """Gives a function that waits for the result."""

    def result():
        if not receiver.poll(_PATIENCE_S):
            raise TrialFailed(f"no result after {_PATIENCE_S} s")
        succeeded, found = receiver.recv()
        _wait_without_reaping(child.pid)
        if not succeeded:
            raise TrialFailed(found)
        return found

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    gc.freeze()  # or each contender's collections would pay for the other contenders' imports
    child = context.Process(target=_run, args=(sender, function, arguments))
    child.start()
    try:
        sender.close()
        yield result
    except BaseException as error:
        # multiprocessing's resource tracker outlives SIGTERM, and unlinks what a peer has in /dev/shm.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGTERM)
            time.sleep(_UNLINK_S)
        if isinstance(error, EOFError):
            raise TrialFailed("the process died") from None
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.join()
        receiver.close()


def interleaved(trials, rounds):
    """`trials` maps a name to a function. The answer maps it to the results of its rounds."""
    results = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            results[name].append(in_fresh_process(trial))
    return results


def _run(sender, function, arguments):
    os.setpgid(0, 0)
    os.dup2(2, 1)  # stdout is for the tables alone
    try:
        sender.send((True, function(*arguments)))
    except Exception:
        sender.send((False, traceback.format_exc().strip()))


def _wait_without_reaping(pid):
    """Until it is reaped, no other process can get its number, which is also that of its group."""
    deadline = time.monotonic() + _EXIT_S
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < deadline:
        time.sleep(0.002)
