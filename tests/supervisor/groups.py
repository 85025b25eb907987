"""Talks to workers that run targets.serve."""

import ast
import os
import select
import signal


def tell(group, index, code):
    os.write(group.channel(index), f"{code}\n".encode())


def ask(group, index, code):
    tell(group, index, code)
    assert select.select([group.channel(index)], [], [], 20)[0]
    return ast.literal_eval(os.read(group.channel(index), 1 << 16).decode())


def end(pids):
    """For what a cleanly ended worker has left, which would live as long as the tests."""
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def await_events(group, count=1):
    events = []
    while len(events) < count:
        assert select.select([group], [], [], 20)[0]
        events += group.events()
    return sorted(events, key=lambda event: event.index)
