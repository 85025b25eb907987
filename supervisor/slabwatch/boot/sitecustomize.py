"""Runs first in every Python of a job, because `slabwatch run` puts this folder on PYTHONPATH.

It makes the process answer for its stacks and outlive the scheduler's warning, adapts torchrun if that is
imported, takes the folder off sys.path, and hands over to the sitecustomize that it shadows. That Python may
be of any age, and may not have slabwatch.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]


def _load(name):  # type: ignore[no-untyped-def]
    path = os.path.join(os.path.dirname(_here), name)
    names = {"__file__": path}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    return names


def _shield():  # type: ignore[no-untyped-def]
    """Some schedulers warn every process. Python still reports the default, as Lightning needs to find it."""
    if _warning and _signal.getsignal(_warning) == _signal.SIG_DFL:
        _dump["set_unseen"](_warning, _signal.SIG_IGN)


def _guarded(execute):  # type: ignore[no-untyped-def]
    """An exec drops handlers, so a request for stacks during it would kill the new program."""

    def guarded(*arguments, **options):  # type: ignore[no-untyped-def]
        _dump["ignore_requests"]()
        if _warning and _signal.getsignal(_warning) == _signal.SIG_DFL:
            _dump["set_unseen"](_warning, _signal.SIG_DFL)  # a shell cannot trap what it finds ignored
        try:
            execute(*arguments, **options)
        finally:
            _shield()
            _dump["arm"]()

    return guarded


class _TorchrunFinder:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch.distributed.elastic.multiprocessing.api":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module):  # type: ignore[no-untyped-def]
            execute(module)
            try:
                _load("torchrun.py")["adapt"](module)
            except Exception as error:
                sys.stderr.write(
                    "slabwatch: this version of torchrun is not supported (" + repr(error) + "). "
                    "It will cut the grace to 30s.\n"
                )

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


try:
    _dump = _load("dump.py")
    _warning = int(os.environ.get("SLABWATCH_WARNING_SIGNAL", 0))
    if _warning and _signal.getsignal(_warning) == _signal.SIG_IGN:  # a parent's shield
        _signal.signal(_warning, _signal.SIG_DFL)
    # Lightning's teardown sets every signal to what Python has reported for it, which must not be death.
    for _signum in (_dump["DUMP_SIGNAL"], _dump["DUMP_AND_STOP_SIGNAL"]):
        _signal.signal(_signum, _signal.SIG_IGN)
    _shield()
    _dump["arm"]()
    os.execv, os.execve = _guarded(os.execv), _guarded(os.execve)
except Exception:
    pass  # no memfd or no ctypes: the job runs as well without
else:
    if "SLABWATCH_GRACE" in os.environ:
        sys.meta_path.insert(0, _TorchrunFinder())

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    sys.modules["sitecustomize"] = _this
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
