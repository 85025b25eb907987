"""The `slabloader` command."""

import sys
from collections.abc import Sequence

from slabloader.cli.errors import BadInput
from slabwatch import command

COMMANDS = {
    "run": "run a training script or command, unchanged, with every torch DataLoader on slabs",
    "compare": "time your own loader on torch and on slabs, and check that the batches are equal",
    "demo": "time an epoch of Fashion-MNIST with and without slabloader",
    "doctor": "check this machine, with a fix for each problem",
}


def main(argv: Sequence[str] | None = None) -> int:
    about, words = "A fast, supervised data loader for PyTorch.", sys.argv[1:] if argv is None else argv
    return command.run("slabloader", about, COMMANDS, words, BadInput.exit_code)
