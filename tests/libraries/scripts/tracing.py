"""Notes what a training script sees, in $TRACE/RANK.json. Like the scripts, it does not import slabloader."""

import contextlib
import hashlib
import json
import logging
import os
import random
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch

DATA = Path(os.environ["DATA"])  # both runs of a script read the same files
_results = {"scenarios": {}, "warnings": [], "network": []}


def _refuse_the_network(event, arguments):
    """Also noted, since libraries swallow the error."""
    is_connection = event == "socket.connect" and isinstance(arguments[1], tuple)
    if is_connection or event == "socket.getaddrinfo":
        host = arguments[1][0] if is_connection else arguments[0]
        if host not in ("127.0.0.1", "::1", "localhost"):
            _results["network"].append(host)
            raise OSError(f"the tests do not use the network, but {host} was asked for")


class _Warnings(logging.Handler):
    def emit(self, record):
        _results["warnings"].append(record.getMessage())


sys.addaudithook(_refuse_the_network)
logging.getLogger("slabloader").addHandler(_Warnings(logging.WARNING))


def _leaves(value, path):
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, value
        if hasattr(value, "affine"):  # MONAI's
            yield f"{path}.affine", value.affine
    elif isinstance(value, Mapping | list | tuple) or hasattr(value, "to_dict"):
        yield path, type(value).__name__
        value = value.to_dict() if hasattr(value, "to_dict") else value
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, f"{path}[{key!r}]")
    else:
        yield path, value


def describe(value):
    """Types, shapes and a hash of every byte."""
    lines = []
    for path, leaf in _leaves(value, ""):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            data = np.asarray(leaf.detach() if isinstance(leaf, torch.Tensor) else leaf).tobytes()
            leaf = f"{type(leaf).__name__} {leaf.dtype} {tuple(leaf.shape)} {hashlib.sha1(data).hexdigest()}"
        lines.append(f"{path} {leaf}")
    return lines


def _is_in_a_slab(batch):
    """By the kernel's word. Only a field of more than 64 KiB gets one."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:slab" in line and "slabwatch" not in line]
    addresses = [leaf.data_ptr() for _, leaf in _leaves(batch, "") if isinstance(leaf, torch.Tensor)]
    return any(int(start, 16) <= at < int(end, 16) for at in addresses for start, end in spans)


def _kill_supervised_workers():
    """They are grandchildren and torch's are not, so a run with deaths is compared with one without."""
    for supervisor in psutil.Process().children():
        for worker in supervisor.children():
            worker.kill()


class Scenario:
    def __init__(self, kills):
        self.batches, self.in_slabs, self.results, self.kills = [], 0, {}, kills

    def note(self, batch):
        if self.kills and len(self.batches) == 1:
            _kill_supervised_workers()
        self.batches.append(describe(batch))
        self.in_slabs += _is_in_a_slab(batch)
        return batch

    def watch(self, loader):
        return map(self.note, loader)

    def keep(self, name, value):
        self.results[name] = describe(value)

    def fit(self, model, loader, loss_of, epochs=2):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss_of(self.note(batch)).backward()
                optimizer.step()
        self.keep_weights(model)

    def keep_weights(self, model):
        assert all(weights.isfinite().all() for weights in model.parameters())  # or any two runs would agree
        self.keep("weights", model.state_dict())


@contextlib.contextmanager
def scenario(name):
    """One whose name ends in "killed" loses its workers at its second batch."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    yield (seen := Scenario(kills=name.endswith("killed")))
    seen.keep("next draws", [random.random(), np.random.rand(), torch.rand(1)])
    _results["scenarios"][name] = vars(seen)
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    Path(os.environ["TRACE"], f"{rank}.json").write_text(json.dumps(_results))


class Noisy(torch.utils.data.Dataset):
    """Its rows show the order and all three global generators. Four of them fill a slab."""

    WIDTH = 5000

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.rand(self.WIDTH) * 0.01 * random.random() * np.random.rand(), index / 32


def regression(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).square().mean()


def picture(number, size=(96, 72)):
    from PIL import Image

    pixels = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.BICUBIC)
