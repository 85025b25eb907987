"""The one table of names that stored pickles use, and that have moved or gone since.

Pickle imports the module that a pickle names, and takes the class from it. So each old module is given a
`__getattr__` that looks here, and one that no longer exists is made up for that purpose.
"""

import functools
import pkgutil
import sys
import types

# By the module and the name that a release wrote, where that is now. All modules are within the package.
MOVED = {
    "datasets.arrays": {"ArrayDataset": "public:ArrayDataset"},
    "datasets.cache": {"SharedCache": "public:SharedCache"},
    "datasets.convert": {"Convert": "public:Convert"},
    "datasets.images.output": {"Values": "datasets.released:Values"},
    "datasets.images.pixel_cache": {"PixelCache": "datasets.released:Attributes"},
    "datasets.images.renderer": {"Renderer": "datasets.released:renderer"},
    "datasets.images.sources": dict.fromkeys(["ArraySource", "FileSource"], "datasets.released:Attributes"),
    "datasets.pickling": {"_InFile": "datasets.released:InFile"},
    "datasets.read_through": {"ReadThrough": "datasets.released:ReadThrough"},
    "datasets.shared_list": {"SharedList": "public:SharedList", "_rebuild": "datasets.released:shared_list"},
    "datasets.store": {"Store": "datasets.released:Store"},
    "errors": {"_Verbatim": "errors:Verbatim"},
    "huggingface": {
        name: f"integrations.huggingface:{name}" for name in ("_Courier", "_Dispatcher", "_Shard")
    },
    "loader.bad_samples": {"BadSample": "loader.report.bad_samples:BadSample"},
}


def find(module: str, name: str) -> object:
    if name not in MOVED[module]:
        raise AttributeError(f"module 'slabloader.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"slabloader.{MOVED[module][name]}")


def forward_old_names() -> None:
    """It runs last in the package's import, so a module that is not loaded by then is taken to be gone."""
    for module in MOVED.keys() - {"huggingface"}:  # That one is loaded on first use, and forwards its own.
        path = f"slabloader.{module}"
        names = vars(sys.modules.setdefault(path, types.ModuleType(path)))
        names["__getattr__"] = functools.partial(find, module)
