"""The stored form of a loader's state. See docs/resume.md. The tests keep a sample of each version."""

import base64
import json
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from slabloader.loader.progress import Cursor, WorkerState
from slabloader.loader.sampling.randomness import Snapshot

VERSION = 1


def encode_random(snapshot: Snapshot) -> dict[str, str]:
    return {name: base64.b64encode(zlib.compress(state, 1)).decode() for name, state in snapshot.items()}


def decode_random(encoded: dict[str, str]) -> Snapshot:
    return {name: zlib.decompress(base64.b64decode(text)) for name, text in encoded.items()}


def encode_worker(worker: WorkerState, is_stream: bool) -> dict[str, Any]:
    encoded: dict[str, Any] = {"random": encode_random(worker.random)}
    if is_stream:
        consumed, ended, state, cut_short = worker.cursor
        encoded["opening_random"] = encode_random(worker.opening_random)
        encoded["stream"] = state and list(pickle.loads(state))
        encoded.update(consumed=consumed, ended=ended, cut_short=cut_short)
    return encoded


def decode_worker(encoded: dict[str, Any]) -> WorkerState:
    stream = encoded.get("stream")
    consumed, ended = encoded.get("consumed", 0), encoded.get("ended", False)
    cursor = Cursor(consumed, ended, stream and pickle.dumps(stream), encoded.get("cut_short", False))
    return WorkerState(
        decode_random(encoded["random"]), decode_random(encoded.get("opening_random", {})), cursor
    )


def is_in_mid_epoch(state: Mapping[str, Any]) -> bool:
    return state["epoch"] is not None and not state["epoch"]["finished"]


def _canonical(value: Any) -> Any:
    """The same after a trip through JSON or YAML. What a user's state holds beyond that is not checked."""
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return value if isinstance(value, int | float | str) else None


def _checksum(state: Mapping[str, Any]) -> int:
    content = _canonical({key: value for key, value in state.items() if key != "checksum"})
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def seal(state: dict[str, Any]) -> dict[str, Any]:
    state = {"version": VERSION, **state}
    return {**state, "checksum": _checksum(state)}


def verify(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict takes what state_dict() returned, but got {type(state).__name__}.")
    if "version" not in state and "checksum" not in state:
        keys = ", ".join(map(repr, list(state)[:8]))
        raise ValueError(
            f"This is not the state of a slabloader DataLoader: its keys are {keys}. Pass what state_dict() "
            "returned, or {} to start afresh."
        )
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This loader state has format version {version}, but this slabloader reads up to {VERSION}. "
            "Upgrade slabloader."
        )
    if version != VERSION or state.get("checksum") != _checksum(state):
        raise ValueError(
            "This loader state is damaged: its checksum does not match. Use an earlier checkpoint, or {} to "
            "start afresh."
        )
