"""Trains examples/fashion_mnist.py with and without `slabloader run`, and compares the weights."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from slabloader.cli import mnist
from slabloader.cli.launch import existing_path
from slabwatch.errors import CommandError

ROOT = Path(__file__).parents[1]
SCRIPT = "examples/fashion_mnist.py"


def train(title, launcher, folder):
    """Returns the seconds of all its epochs, and its weights."""
    print(f"\n$ {title} {SCRIPT}", flush=True)
    command = [sys.executable, *launcher, SCRIPT, "--root", folder, "--save", folder / "weights.pt"]
    seconds = 0.0
    # With one thread, the model's sums are taken in one order, and a busy machine slows both runs alike.
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True) as script:
        for line in script.stdout:
            print(line, end="", flush=True)
            seconds += sum(map(float, re.findall(r"^epoch .* ([\d.]+) s$", line)))
    if script.returncode:
        raise CommandError(f"the script ended with code {script.returncode}.")
    return seconds, torch.load(folder / "weights.pt")


def main(path):
    data = mnist.load(None if path is None else existing_path(path))
    if data.images.shape[1:3] != (28, 28) or data.labels.max() > 9:
        raise CommandError(f"the script needs images of 28x28 in 10 classes, which {data.source} has not.")
    if data.source is None:
        print("Fashion-MNIST was not found, so its files hold generated noise, from which nothing is learnt.")
        print("For the real data, give --data DIR or install Debian's dataset-fashion-mnist.")
    else:
        print(f"{len(data.labels):,} images from {data.source}.")
    with tempfile.TemporaryDirectory() as name:
        data.save_for_torchvision(folder := Path(name))
        before, expected = train("python", (), folder)
        after, found = train("slabloader run", ("-m", "slabloader", "run"), folder)
    if different := [
        key for key in expected if expected[key].numpy().tobytes() != found[key].numpy().tobytes()
    ]:
        raise CommandError(f"the weights differ in {', '.join(different)}. This is a bug in slabloader.")
    print(f"\nThe weights are equal in every bit. The epochs took {before:.1f} s, and then {after:.1f} s.")
    print(f"That is {before / max(after, 0.01):.1f}x as fast, with a small model. Try your own script:")
    print("slabloader compare -- python train.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.demo", description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="a folder of Fashion-MNIST or MNIST IDX files")
    try:
        main(parser.parse_args().data)
    except (CommandError, OSError) as error:
        sys.exit(f"demo: {error}")
