"""Runs first in every Python of a job, because `slabloader run` and `compare` put this folder on PYTHONPATH.

It waits for torch to be imported, takes the folder off sys.path, and hands over to the sitecustomize that
it shadows. That Python may be of any age, and may have neither torch nor slabloader. Where this file is
shadowed itself, slabloader_boot.py runs it later.
"""
# mypy: allow-untyped-defs

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_is_start_up = __name__ != "slabloader_boot"
if _is_start_up:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
_settings = os.environ.get("SLABLOADER_RUN")
_module = "slabloader.cli.run_inside"
if os.environ.get("SLABLOADER_COMPARE"):
    _settings, _module = os.environ["SLABLOADER_COMPARE"], "slabloader.cli.compare_inside"


class _AfterImport:
    """A finder that stays until torch is imported. Where slabloader imports torch, it waits for both."""

    depth = 0
    is_searching = False

    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "slabloader") or self.is_searching:
            return None
        self.is_searching = True  # under the import lock. Another finder may ask the rest in turn, too.
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        finally:
            self.is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def finish(self):
        if self.depth or "torch" not in sys.modules or self not in sys.meta_path:
            return
        sys.meta_path = [
            each for each in sys.meta_path if each is not self
        ]  # a thread may be looping over it
        try:
            __import__(_module, fromlist=["join"]).join(_settings)
        except Exception as error:
            if '"quiet": true' not in str(_settings) and sys.stderr is not None:
                problem = type(error).__name__ + ": " + str(error)
                sys.stderr.write(
                    "slabloader: " + sys.executable + " keeps torch's loaders. " + problem + "\n"
                )


class _Loader:
    def __init__(self, loader, finder):
        self._loader, self._finder = loader, finder

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.depth += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._finder.depth -= 1
        self._finder.finish()


if _settings and sys.version_info[0] > 2:
    sys.meta_path.insert(0, _AfterImport())
    sys.meta_path[0].finish()  # type: ignore[attr-defined]  # a .pth file may have imported torch

if _is_start_up:
    _this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as _error:
        sys.modules["sitecustomize"] = _this
        if getattr(_error, "name", "sitecustomize") != "sitecustomize":
            raise
