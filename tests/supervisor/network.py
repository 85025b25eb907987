"""A network with nothing but loopback, for servers that insist on listening on every address."""

import os
import shutil

import pytest

# With no address but 127.0.0.1, the C library takes the machine to have no IPv4, and resolves no name.
_SET_UP = (
    "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && echo up && exec cat"
)


def private_network(programs):
    """The words that run a command in it, under the same pid. It lasts as long as `programs`."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "hostname") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    spaces = ("--net", "--uts") if os.geteuid() == 0 else ("--net", "--uts", "--user")
    as_root = ("--map-root-user",) if "--user" in spaces else ()
    holder = programs.start("unshare", *spaces, *as_root, "sh", "-c", _SET_UP)
    if holder.line() != "up":
        pytest.skip(f"needs a network namespace: {holder.finish().err.strip()}")
    return ("nsenter", "--target", str(holder.pid), "--preserve-credentials", *spaces)
