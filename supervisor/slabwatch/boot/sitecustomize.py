"""Runs first in every Python of a job, because `slabwatch run` puts this folder on PYTHONPATH.

It makes the process answer for its stacks, takes the folder off sys.path, and hands over to the
sitecustomize that it shadows. That Python may be of any age, and may not have slabwatch.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

try:
    with open(os.path.join(os.path.dirname(_here), "dump.py"), "rb") as _file:
        _dump = {}  # type: ignore[var-annotated]
        exec(compile(_file.read(), _file.name, "exec"), _dump)
    _dump["arm"]()
except Exception:
    pass  # no memfd or no faulthandler: the job runs as well without

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    sys.modules["sitecustomize"] = _this
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
