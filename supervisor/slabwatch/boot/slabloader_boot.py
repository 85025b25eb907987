"""The second way in for `slabloader run`, where another launcher's sitecustomize has shadowed ours.

This folder is then still on sys.path, so torch finds the entry point in slabloader_boot.dist-info, and calls
it at the end of its import. The folder stays on the path, for the processes that multiprocessing spawns.
"""

import os
import runpy


def join() -> None:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "sitecustomize.py"))["join_slabloader"]()
