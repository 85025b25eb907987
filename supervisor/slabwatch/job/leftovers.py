"""A leftover is a process that is still running when the command has ended, such as a checkpoint's upload.

- After a success, or an exit that has saved (code 75, or any code after a warning or SIGTERM), leftovers get
  the grace to finish undisturbed. Each that is still there is named, and gets SIGTERM and half a second later
  SIGKILL. The job's exit code stays the command's. After a warning or SIGTERM they get the rest of its grace.
- A wrapper script that dies of SIGTERM, SIGHUP or the warning was not the one meant. The programs below it,
  and a launcher's ranks, get the signal and the rest of the grace.
- After a failure or a hang they get SIGTERM at once, and SIGKILL half a second later.
"""

from __future__ import annotations

import os

from slabwatch import linux

KILL_AFTER_S = 0.5  # between SIGTERM and SIGKILL
QUIET_S = 1.0  # workers and resource trackers end by themselves sooner, and are not worth a word


def is_program_of_wrapper(pid: int, group: int) -> bool:
    """A daemon is not, and has left the job's process group."""
    try:
        if os.getpgid(pid) == group:
            return True
    except ProcessLookupError:  # without subreapers, init may have reaped it
        return False
    return "LOCAL_RANK" in linux.environment_of(pid) and "LOCAL_RANK" not in os.environ
