"""Starts, watches and ends the workers of one loader. It needs Linux.

Starting:

- Under fork, workers are forks of the supervisor, so a replacement gets the dataset as it was when the group
  began. The live trainer may since have changed it, or started threads that hold locks. Only a supervisor
  that replaces a killed one forks from the trainer as it is by then.
- Under spawn and forkserver the target is pickled once, and each worker unpickles its own. Had the supervisor
  unpickled it, its forks would share the offsets of the files that it opened.
- Under forkserver, the supervisor comes from multiprocessing's own server, and its workers are its forks. So
  they start from the modules that torch's workers would, and no epoch pays for those imports again.
- A bare fork breaks a Queue or a manager's proxy, and multiprocessing.Process will not start inside a
  daemonic process. So we fork, and then run multiprocessing's own bootstrap in the child.
- The supervisor closes other groups' channels, which would otherwise never reach their end, and /dev/nvidia*,
  which would keep a dead trainer's GPU memory. Other descriptors may be the dataset's, and stay. In
  those of read-only files, each worker gets its own offset.
- Workers survive the signals that schedulers send to every process. They use a handler and not SIG_IGN, which
  the programs that a dataset starts would inherit.

Orphans go to the supervisor, since a worker cannot tell an adopted child from one whose exit status the
dataset will ask for. Each worker sets a random tag as its soft RLIMIT_LOCKS, which Linux does not enforce and
which fork, exec and setsid keep. By that the supervisor knows whose orphan a process is.

Who clears up:

- After a worker's death, the supervisor kills each orphan that has not the tag of a living worker or of one
  that ended cleanly, and only then reports.
- After the trainer, it kills the whole tree at once.
- After the supervisor, a C handler in each worker kills its descendants and itself, and the trainer sweeps
  the session and the tags.
- At close(), workers return and flush their files: see closing.py. Resource trackers get half a second more,
  to delete what their clients left in /dev/shm. They get none if the supervisor is killed. Whatever else a
  cleanly ended worker has started lives until the trainer ends: see keeper.py.

Remaining holes:

- If the trainer, the supervisor and a worker are killed in the same instant, what that worker started stays.
  So does what a keeper has, if that is killed.
- An orphan that changes its RLIMIT_LOCKS is killed when any worker ends, and can outlive a killed supervisor.
  Under a finite hard limit there are no tags, and a worker's orphans stay zombies until it ends.
- Without subreapers, a job's supervisor knows only the job's tag, and misses orphans that a dataset left.
- The out-of-memory verdict comes from a counter, so another process's kill can be mistaken for ours.
"""

from slabwatch.linux import private_memory, tells_shared_pages
from slabwatch.workers.events import Exited, Stalled
from slabwatch.workers.group import WorkerGroup
from slabwatch.workers.start_methods import default_start_method
from slabwatch.workers.worker import WorkerContext

__all__ = [
    "Exited",
    "Stalled",
    "WorkerContext",
    "WorkerGroup",
    "default_start_method",
    "private_memory",
    "tells_shared_pages",
]
