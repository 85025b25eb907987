"""Runs first in every Python of a job, because both commands put this folder on PYTHONPATH.

It does what the environment asks for, takes the folder off sys.path, and hands over to the sitecustomize that
it shadows. That Python may be of any age, and may have none of torch, slabwatch and slabloader.
"""
# mypy: allow-untyped-defs

import os
import sys

_FOLDER = os.path.join("slabwatch", "boot")


class _AfterImport:
    """A finder that calls `then` with a module once that has been imported, and then leaves."""

    def __init__(self, awaited, then):
        self._awaited, self._then, self._is_searching = awaited, then, False
        if awaited in sys.modules:  # A .pth file has imported it.
            then(sys.modules[awaited])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        if name != self._awaited or self._is_searching:
            return None
        self._is_searching = True  # We hold the import lock. Another finder may ask the rest in turn, too.
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        finally:
            self._is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self, module):
        # It makes a new list, since a thread may be looping over the old one.
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        self._then(module)


class _Loader:
    def __init__(self, loader, then):
        self._loader, self._then = loader, then

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)


def join_slabloader(torch=None):
    """Makes this process part of `slabloader run` or `compare`. slabloader_boot is the other caller."""
    name = "compare" if os.environ.get("SLABLOADER_COMPARE") else "run"
    settings = os.environ.get("SLABLOADER_" + name.upper())
    if not settings:
        return
    try:
        __import__("slabloader.cli." + name + "_inside", fromlist=["join"]).join(settings)
    except Exception as error:
        if '"quiet": true' not in settings and sys.stderr is not None:
            problem = type(error).__name__ + ": " + str(error)
            sys.stderr.write("slabloader: " + sys.executable + " keeps torch's loaders. " + problem + "\n")


def _load(name):
    path = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), name)
    names = {"__file__": path}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    return names


def _adapt_torchrun(api):
    try:
        _load("torchrun.py")["adapt"](api)
    except Exception as error:
        sys.stderr.write(
            "slabwatch: this version of torchrun is not supported (" + repr(error) + "). "
            "It will cut the grace to 30s.\n"
        )


if __name__ == "sitecustomize":
    # The two commands may come from two installations, and one copy of this file does the work of both.
    sys.path[:] = [entry for entry in sys.path if not os.path.normpath(entry).endswith(_FOLDER)]
    if "SLABWATCH_GRACE" in os.environ:
        try:
            _load("dump.py")["arm_for_job"](int(os.environ.get("SLABWATCH_WARNING_SIGNAL", 0)))
        except Exception:
            pass  # With no memfd or no ctypes, the job runs as well without.
        else:
            _AfterImport("torch.distributed.elastic.multiprocessing.api", _adapt_torchrun)
    if sys.version_info[0] > 2 and {"SLABLOADER_RUN", "SLABLOADER_COMPARE"} & set(os.environ):
        _AfterImport("torch", join_slabloader)
    _this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as _error:
        sys.modules["sitecustomize"] = _this
        if getattr(_error, "name", "sitecustomize") != "sitecustomize":
            raise
