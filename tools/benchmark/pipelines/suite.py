"""Takes each pipeline through its sides in turns, checks that they agree, and writes the tables."""

import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from slabwatch import linux
from tools.benchmark import goals
from tools.benchmark.isolation import TrialFailed
from tools.benchmark.pipelines import common, files, rewrites, trainer
from tools.benchmark.pipelines.trainer import PIPELINES
from tools.benchmark.report import progress, section, spread, table, times

TORCH, RUN, CACHED = "torch", "`slabloader run`", "with `--cache`"
_RUN = (sys.executable, "-m", "slabloader", "run", "--quiet")
_LAUNCHERS = {TORCH: (), RUN: (*_RUN, "--"), CACHED: (*_RUN, "--cache", "4GiB", "--")}
_WITH_CACHE = ("imagenet", "imagenet_eval", "v2")
_GOALS = {"imagenet": 4, "imagenet_eval": 4, "cifar": 30, "v2": 3.5, "v2_pure": 3.5, "cutmix": 3.5}
_GOALS |= {"own_dataset": 3, "timm_randaugment": 2.5, "multi_crop": 3.5, "segmentation": 2.5, "diffusion": 2}
_GOALS |= {"tar_stream": 2, "packed_text": 10, "padded_text": 10, "graphs": 5, "timm_prefetcher": 2}
_CACHED_GOAL, _MEDIAN_GOAL = 12, 3.5
_PATIENCE_S, _EXIT_S = 600, 20
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONWARNINGS": "ignore:This DataLoader will create",
    "HF_HOME": str(files.FOLDER / "hf"),
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "YOLO_CONFIG_DIR": str(files.FOLDER),
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
}


@contextlib.contextmanager
def _trainer(launcher):
    """Starts trainer.py, and gives the socket that it listens to."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [*launcher, sys.executable, "-m", trainer.__name__]
        process = subprocess.Popen(
            command, stdin=theirs, stdout=2, env=os.environ | _ENVIRONMENT, start_new_session=True
        )
    try:
        with ours:
            yield ours
        process.wait(_EXIT_S)
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class _Side:
    """One loader, in a fork of a trainer."""

    def __init__(self, requests, *order):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(requests, [b"1"], [theirs.fileno()])
        self._connection = Connection(ours.detach())
        self._connection.send(order)
        self._pid = self._receive()

    def begin_epoch(self):
        self._connection.send(True)

    def end_epoch(self):
        if isinstance(answer := self._receive(), str):
            raise TrialFailed(answer)
        return answer

    def close(self):
        """Its exit must not take the CPU from the next pipeline."""
        with contextlib.suppress(OSError), self._connection:
            self._connection.send(False)
        deadline = time.monotonic() + _EXIT_S
        while linux.start_time(self._pid) is not None and time.monotonic() < deadline:
            time.sleep(0.01)

    def _receive(self):
        try:
            if self._connection.poll(_PATIENCE_S):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            raise TrialFailed("the process died") from None
        raise TrialFailed(f"no result after {_PATIENCE_S} s")


def check_equal(expected, found):
    """Both are what trainer.py has seen in one epoch."""
    for number, (theirs, ours) in enumerate(zip(expected["batches"], found["batches"], strict=False)):
        if theirs != ours:
            raise TrialFailed(f"item {number} of the epoch is {ours}, but torch's is {theirs}")
    if len(expected["batches"]) != len(found["batches"]):
        raise TrialFailed("the epoch is of another length than torch's")
    if expected["generators"] != found["generators"]:
        raise TrialFailed("the generators differ from torch's after the epoch")


def _race(name, trainers, options, notes):
    plans = {each: (trainers[each], name, None) for each in trainers if each != CACHED or name in _WITH_CACHE}
    plans |= {each: (trainers[TORCH], name, each) for each in rewrites.of(name)}
    with contextlib.ExitStack() as stack:
        sides = {
            each: stack.enter_context(contextlib.closing(_Side(*plan, options.shrink, options.photos)))
            for each, plan in plans.items()
        }
        figures = {each: [] for each in sides}
        for side in sides.values():  # The first epoch is not timed, so all run it at once.
            side.begin_epoch()
        for turn in range(options.rounds + 1):
            for each in list(figures):
                try:
                    if turn:
                        sides[each].begin_epoch()
                    figure, seen = sides[each].end_epoch()
                    if each == TORCH:
                        expected = seen
                    elif each in trainers:
                        check_equal(expected, seen)
                    figures[each].append(figure)
                except TrialFailed as error:
                    if each not in rewrites.PEERS:
                        raise TrialFailed(f"{name}, {each}, epoch {turn}: {error}") from None
                    notes.add(f"{each} is left out: {str(error).splitlines()[-1][:200]}")
                    del figures[each]
    seconds = {each: found[1:] for each, found in figures.items()}
    return {"seconds": seconds, "memory": {each: figures[each][0] for each in (TORCH, RUN)}}


def speed_up(result, side=RUN):
    """The median over the turns, so that a drift of the machine cancels."""
    seconds = result["seconds"]
    return statistics.median(a / b for a, b in zip(seconds[TORCH], seconds[side], strict=True))


def run(options):
    if not (names := options.pick_workloads(PIPELINES)):
        return {}, ""
    files.FOLDER.mkdir(parents=True, exist_ok=True)
    results, notes = {}, set()
    with contextlib.ExitStack() as stack:
        needed = [each for each in _LAUNCHERS if each != CACHED or set(names) & set(_WITH_CACHE)]
        trainers = {each: stack.enter_context(_trainer(_LAUNCHERS[each])) for each in needed}
        for name in names:
            began = time.monotonic()
            results[name] = _race(name, trainers, options, notes)
            progress(f"{name}: {times(speed_up(results[name]))} (took {time.monotonic() - began:.0f} s)")
            goals.at_least(f"{name}, over torch", speed_up(results[name]), _GOALS.get(name, 1))
    if "imagenet" in results:
        goals.at_least("imagenet with the cache", speed_up(results["imagenet"], CACHED), _CACHED_GOAL)
    return results, "\n\n".join(_sections(results, options.photos, notes))


def _sections(results, photos, notes):
    source = "generated" if photos is None else f"made from the photographs in `{Path(photos).name}`"
    if usual := {name: found for name, found in results.items() if name in common.PIPELINES}:
        middle = statistics.median(map(speed_up, usual.values()))
        goals.at_least("the median of the common pipelines", middle, _MEDIAN_GOAL)
        intro = (
            "The pipelines that public training code uses most, unchanged, in one program that is started "
            "with and without `slabloader run`. They have 2 persistent workers unless it says otherwise, and "
            f"their JPEG files are {source}. Every byte and stride of the first epoch is equal, and so are a "
            "value from every page of the timed epochs and the generators after each. Times are milliseconds "
            "an epoch. Memory is the peak of what a process does not share, on torch and then on slabs, "
            "where the other processes include the supervisor. "
            f"The median speed-up is {times(middle)}."
        )
        yield section("Common pipelines", intro, _table(usual))
    rows = [
        [PIPELINES[name][0], each, spread(seconds), times(speed_up(found, each)), _pixels(each)]
        for name, found in results.items()
        if len(found["seconds"]) > 2
        for each, seconds in found["seconds"].items()
    ]
    if rows:
        intro = (
            "The cache is filled in the first epoch, so these are the later ones. DALI, SPDL and `Images` "
            "need the pipeline rewritten, and get 2 threads or workers. They give other pixels, so they are "
            "checked for shapes, labels and mean values."
        )
        header = "pipeline", "loader", "ms", "speed-up", "torch's batches"
        yield section("The cache, and other loaders", intro, table(header, rows), " ".join(sorted(notes)))
    if others := {name: found for name, found in results.items() if name not in usual}:
        intro = "Each is built as its library's guide says, and measured and checked in the same way."
        yield section("Other libraries", intro, _table(others))


def _pixels(side):
    return "yes" if side in _LAUNCHERS else "no"


def _table(results):
    def row(name, found):
        seconds = (spread(found["seconds"][each]) for each in (TORCH, RUN))
        theirs, ours = (
            {key: size / 2**20 for key, size in each.items()} for each in found["memory"].values()
        )
        memory = (f"{theirs[key]:.0f} / {ours[key]:.0f}" if theirs["worker"] else "" for key in theirs)
        return [PIPELINES[name][0], *seconds, times(speed_up(found)), *memory]

    header = "pipeline", TORCH, RUN, "speed-up", "a worker, MiB", "other processes, MiB"
    return table(header, [row(*each) for each in results.items()])
