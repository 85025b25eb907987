"""`slabloader doctor` has one function for each check. All run, even if one raises."""

import argparse
import dataclasses
import os
import platform
import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch

from slabloader import ArrayDataset, Collator, Convert, DataLoader
from slabloader.cli.errors import CheckFailed
from slabloader.cli.output import counted, say, show_table
from slabloader.slabs import cuda
from slabloader.system import cpus
from slabloader.system.memory import available_memory
from slabloader.system.native import NATIVE
from slabwatch import cgroups
from slabwatch.command import version
from slabwatch.units import format_size

if TYPE_CHECKING or NATIVE:
    import resource

    from slabloader.collate._views import kernel_name, reads_flags_in_place, uses_exchange_api

_OLDEST = {"torch": (2, 6), "numpy": (1, 26)}
_LITTLE_MEMORY = 1 << 30
_FEW_DESCRIPTORS = 1024
_PATIENCE_S = 30


@dataclasses.dataclass(frozen=True)
class Finding:
    """One with a fix is a warning, unless it is `broken`: slabloader works, but could work better."""

    detail: str
    fix: str = ""
    broken: bool = False

    @property
    def state(self) -> str:
        return "PROBLEM" if self.broken else "warning" if self.fix else "ok"


def describe(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if something does not work. Warnings alone give 0."


def execute(arguments: argparse.Namespace) -> None:
    findings = {name: _attempt(check, fix) for name, check, fix in _checks()}
    rows = [(name, finding.state, finding.detail) for name, finding in findings.items()]
    show_table(("check", "result", "found"), rows, left=range(3))
    for name, finding in findings.items():
        if finding.fix:
            say()
            say(f"Fix for {name}: {finding.fix}")
    if broken := [name for name, finding in findings.items() if finding.broken]:
        raise CheckFailed(f"{counted(len(broken), 'problem')}: {', '.join(broken)}.")


def _checks() -> list[tuple[str, Callable[[], Finding], str]]:
    """Each comes with the fix for the case that it raises."""
    reinstall = "Install slabloader again, with this Python and this torch."
    if not NATIVE:
        return [("versions", _versions, reinstall), ("platform", _portable, "")]
    mounts = "Check that /proc and /sys/fs/cgroup are mounted and readable."
    return [
        ("versions", _versions, reinstall),
        ("vector kernels", _kernels, f"{reinstall} Until then, set SLABLOADER_KERNELS=portable."),
        (
            "shared memory",
            _shared_memory,
            "Workers need fork, socketpair and memfd_create. Allow them in the sandbox, and look at "
            "`ulimit -u`, `-n`, `-f` and `-v`. Until then, use num_workers=0.",
        ),
        ("CPUs", _cpus, mounts),
        ("memory", _memory, mounts),
        ("descriptors", _descriptors, mounts),
        ("pinning", _pinning, "Check the GPU's driver with nvidia-smi. Until then, leave pin_memory off."),
    ]


def _attempt(check: Callable[[], Finding], fix: str) -> Finding:
    try:
        return check()
    except Exception as error:
        return Finding(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}", fix, broken=True)


def _versions() -> Finding:
    found = {"torch": str(torch.__version__), "numpy": np.__version__}
    detail = f"slabloader {version()}, Python {platform.python_version()}, " + ", ".join(
        f"{name} {version}" for name, version in found.items()
    )
    for name, (major, minor) in _OLDEST.items():
        if tuple(int(part) for part in found[name].split(".")[:2]) < (major, minor):
            return Finding(detail, f"Install {name} {major}.{minor} or later.", broken=True)
    torch.from_numpy(np.zeros(1))  # This raises if torch was built for another NumPy.
    if NATIVE and not uses_exchange_api():
        fix = "Upgrade torch: this one has no DLPack 1 exchange API, so tensors are read slowly."
        return Finding(detail, fix)
    if NATIVE and not reads_flags_in_place():
        fix = "Upgrade slabloader: it cannot find this torch's tensor flags, so it reads tensors slowly."
        return Finding(detail, fix)
    return Finding(detail)


def _portable() -> Finding:
    fix = "Unset SLABLOADER_PORTABLE." if sys.platform == "linux" else "Train on Linux, or in WSL 2."
    return Finding("batches come from torch's own workers, with no gain in speed and no recovery", fix)


def _kernels() -> Finding:
    pixels = np.random.default_rng(0).integers(256, size=(4096, 37, 31, 3), dtype=np.uint8)
    converted = Convert(pixels[:64], dtype=np.float32, permute=(2, 0, 1), divide=255)
    ((gathered,),) = DataLoader(ArrayDataset(converted), batch_size=64)
    if not np.array_equal(Collator()(list(pixels)), pixels) or not np.array_equal(gathered, converted[:]):
        raise RuntimeError(f"the {kernel_name()} kernels give wrong results")
    detail = f"{kernel_name()} on {platform.machine()}, with NumPy's results"
    if kernel_name() == os.environ.get("SLABLOADER_KERNELS") != "avx2":
        return Finding(detail, "Unset SLABLOADER_KERNELS, which rules out faster kernels.")
    if kernel_name() == "sse2":
        return Finding(
            detail, "The CPU shows no AVX2. In a virtual machine, pass the host's CPU type through."
        )
    return Finding(detail)


def _lies_in_a_slab(tensor: torch.Tensor) -> bool:
    field = getattr(tensor.untyped_storage(), "slab_field", None)
    return field is not None and field.lease is not None


def _shared_memory() -> Finding:
    rows: Any = np.arange(1 << 20).reshape(4, -1)
    with DataLoader(rows, batch_size=2, num_workers=1, timeout=_PATIENCE_S, max_retries=0) as loader:
        batches = list(loader)
    if not np.array_equal(torch.cat(batches), rows):
        raise RuntimeError("a batch changed on its way from the worker")
    if not all(map(_lies_in_a_slab, batches)):
        raise RuntimeError("a batch was copied from the worker, and did not come by slab")
    detail = "a supervised worker delivers batches by slab"
    if os.path.isdir("/dev/shm"):
        detail += f"; /dev/shm, which slabs do not use, has {format_size(shutil.disk_usage('/dev/shm').free)}"
    # A memfd counts as a file, and a slab is mapped whole.
    for limit, flag, what in (
        (resource.RLIMIT_FSIZE, "f", "file size"),
        (resource.RLIMIT_AS, "v", "address"),
    ):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            fix = f"The {what} limit caps slabs at {format_size(most)}. Run `ulimit -{flag} unlimited`."
            return Finding(detail, fix)
    return Finding(detail)


def _cpus() -> Finding:
    visible, quota = cpus.visible_cpus(), cgroups.cpu_quota()
    detail = f"{visible} of {os.cpu_count()} may be used"
    if quota is not None and cpus.usable_cpus() < visible:
        return Finding(
            f"{detail}, but the cgroup allows the time of {quota:g}",
            f"Keep num_workers and OMP_NUM_THREADS at {cpus.usable_cpus()} or below, or raise the quota "
            "(docker run --cpus, or the pod's CPU limit).",
        )
    if visible == 1:
        fix = "Workers would share one CPU with the trainer. Ask for more (Slurm: --cpus-per-task)."
        return Finding(detail, fix)
    return Finding(detail)


def _memory() -> Finding:
    free, limit = available_memory(), min((limit for limit, _ in cgroups.memory_limits()), default=None)
    detail = f"{format_size(free)} available of {format_size(psutil.virtual_memory().total)}"
    if limit is not None:
        detail += f", under a cgroup limit of {format_size(limit)}"
    if free < _LITTLE_MEMORY:
        where = (
            "Free some memory" if limit is None else "Raise the limit (docker run --memory, Slurm's --mem)"
        )
        return Finding(detail, f"{where}, or use fewer workers and set prefetch_memory.")
    return Finding(detail)


def _descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"{soft:,} may be open"
    if soft >= _FEW_DESCRIPTORS:
        return Finding(detail)
    if hard >= _FEW_DESCRIPTORS:
        return Finding(detail, f"Each worker needs a few. Run `ulimit -n {min(hard, 65536)}`.")
    return Finding(detail, "Raise the hard limit: docker run --ulimit nofile=65536, or limits.conf.")


def _pinning() -> Finding:
    if not cuda.driver.available():
        if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            fix = "Install a CUDA build of torch that suits the driver which nvidia-smi shows."
            return Finding("there is an NVIDIA driver, but torch finds no GPU", fix)
        return Finding("no accelerator, so there is nothing to pin for")
    if reason := cuda.driver.why_no_fence():
        return Finding(f"each batch is copied once more, because {reason}", cuda.TO_PIN_IN_PLACE)
    rows: Any = np.arange(1 << 18).reshape(2, -1)
    with DataLoader(rows, batch_size=2, pin_memory=True) as loader:
        (batch,) = loader
        if not np.array_equal(batch, rows):
            raise RuntimeError("a batch changed as it was pinned")
        if not batch.is_pinned():
            raise RuntimeError("a batch is not pinned, though pin_memory is on")
        if _lies_in_a_slab(batch):  # A copy would be pinned too.
            return Finding("slabs are pinned in place")
    return Finding("the driver refused to pin a slab, so each batch is copied once more", cuda.TO_PIN_MORE)
