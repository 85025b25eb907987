"""The package's log, which names the rank where there is one."""

import logging
import os

import torch.distributed

_logger = logging.getLogger("slabloader")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def distributed() -> tuple[int, int]:
    """(world size, rank) of torch.distributed, or (1, 0) while it is not running."""
    if is_distributed():
        return torch.distributed.get_world_size(), torch.distributed.get_rank()
    return 1, 0


def rank() -> int | None:
    world_size, own = distributed()
    if world_size > 1:
        return own
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def warn(text: str) -> None:
    own = rank()
    encodable = text.encode(errors="backslashreplace").decode()  # file names can hold lone surrogates
    text = encodable if own is None else f"[rank {own}] {encodable}"
    if not _logger.hasHandlers():  # Python then prints the bare text, with nothing to say whose it is.
        text = "\n".join(f"slabloader: {line}" for line in text.splitlines())
    _logger.warning("%s", text)
