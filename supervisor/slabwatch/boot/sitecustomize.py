"""Runs first in every Python of a job, because `slabwatch run` puts this folder on PYTHONPATH.

It makes the process answer for its stacks, adapts torchrun if that is imported, takes the folder off
sys.path, and hands over to the sitecustomize that it shadows. That Python may be of any age, and may not
have slabwatch.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]


def _load(name):  # type: ignore[no-untyped-def]
    names = {}  # type: ignore[var-annotated]
    with open(os.path.join(os.path.dirname(_here), name), "rb") as file:
        exec(compile(file.read(), file.name, "exec"), names)
    return names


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
                    "It will die of SIGUSR1, and cut the grace to 30s.\n"
                )

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


try:
    _load("dump.py")["arm"]()
except Exception:
    pass  # no memfd or no faulthandler: the job runs as well without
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
