"""The second way in, for a Python in which another launcher's sitecustomize has shadowed ours.

This folder is then still on sys.path, so torch finds the entry point in slabloader_boot.dist-info, and calls
it at the end of its import. The folder stays on the path, for the processes that multiprocessing spawns.
"""

import os


def join() -> None:
    path = os.path.join(os.path.dirname(__file__), "sitecustomize.py")
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), {"__name__": __name__, "__file__": path})
