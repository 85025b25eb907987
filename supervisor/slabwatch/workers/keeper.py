"""What a cleanly ended worker has started, such as a copy in the background, lives until the trainer ends.

Those processes are the supervisor's orphans, so it stays as their keeper, for as long as there is one. It
first becomes a new interpreter: as a fork it would hold the trainer's slabs, and a copy of each page that the
trainer goes on to change. An exec keeps children and orphans.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, NoReturn

from setproctitle import setproctitle

from slabwatch import core, linux
from slabwatch.workers import mp_private
from slabwatch.workers.worker import GroupConfig

_LONGEST_WAIT_S = 1.0  # Without pidfds, nothing tells of the end of a trainer that is not our parent.


class GroupReaper(core.Reaper):
    """Its `parent` is the trainer, also where the real one is multiprocessing's fork server."""

    def __init__(self, config: GroupConfig) -> None:
        self._config = config
        super().__init__(config.trainer, tags=range(config.first_tag, config.first_tag + config.count))

    @property
    def parent_gone(self) -> bool:
        if self._config.start_method == "forkserver":
            return linux.start_time(self._config.trainer) != self._config.trainer_started
        return super().parent_gone


def become(config: GroupConfig) -> NoReturn:
    arguments = tuple(config._replace(inherited=(), files=()))
    with contextlib.suppress(OSError):
        mp_private.become_python(__name__, arguments)
    main(arguments)


def main(arguments: tuple[Any, ...]) -> NoReturn:
    config = GroupConfig(*arguments)
    reaper = GroupReaper(config)
    try:
        setproctitle(f"{config.title} keeper")
        reaper.reap()
        while reaper.children() and not reaper.parent_gone:
            reaper.wait(min(reaper.orphan_poll_s, _LONGEST_WAIT_S))
            reaper.reap()
    finally:
        reaper.kill_all()
        os._exit(0)
