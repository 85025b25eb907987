"""The file of `--trace`, apart from its events. The command prepares it without importing torch."""

import os

START, END = b'[\n{"name": "process_name", "ph": "M", "pid": 0, "args": {"name": "slabloader"}}', b"\n]\n"


def start_trace(path: str) -> None:
    """Where its name was forgotten, the next word is the user's file. So only a trace is emptied."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"The trace needs a plain file, such as trace.json, but got {path!r}.")
    with open(path, "a+b") as file:
        file.seek(0)
        if file.read(len(START)) not in (b"", START):
            raise ValueError(
                f"{path!r} is not an earlier trace. Give the trace a file of its own, or remove that."
            )
        file.truncate(0)
        file.write(START + END)
