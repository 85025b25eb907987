"""The `slabwatch` command."""

import sys
from collections.abc import Sequence

from slabwatch import command

COMMANDS = {
    "run": "run a command, restart it when it fails or hangs, and leave nothing behind",
    "status": "show jobs, their ranks and their loaders' workers",
    "check": "exit with 0 while a job runs and is within its deadline, and else with 1",
    "stacks": "print the Python stacks of a running job",
    "stop": "stop a job for good",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    failure = 125 if words[:1] == ["run"] else 1  # Every other code of `run` may be the job's own.
    if sys.platform != "linux" and words and words[0] in COMMANDS:
        print("slabwatch: this command needs Linux", file=sys.stderr)
        return failure
    return command.run("slabwatch", "Supervises long jobs.", COMMANDS, words, failure)
