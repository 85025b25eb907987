"""Talks to workers that run targets.serve."""

import ast
import os
import select


def tell(crew, index, code):
    os.write(crew.channel(index), f"{code}\n".encode())


def ask(crew, index, code):
    tell(crew, index, code)
    assert select.select([crew.channel(index)], [], [], 20)[0]
    return ast.literal_eval(os.read(crew.channel(index), 1 << 16).decode())


def await_events(crew, count=1):
    events = []
    while len(events) < count:
        assert select.select([crew], [], [], 20)[0]
        events += crew.events()
    return sorted(events, key=lambda event: event.index)
