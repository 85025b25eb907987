"""A loader's state is a dict of plain values. Every later release reads versions 1 to 3.

Version 1 has no checksum of a stream, and version 2 has an older kind.

- `version`, `checksum`: 3, and a CRC-32 of the plain values in the rest. A damaged or newer state is refused
  with a `ValueError`.
- `shape`, `rank`, `world_size`: what the loader must match.
- `random`: generators by name, as zlib and base64 text.
- `sampler`, `sampler_cut_short`: the sampler's own state, and whether it was left before its end.
- `dataset`: the state of the trainer's copy of the dataset.
- `epoch`: None before the first `iter()`. Otherwise its seed, the generators from before the sampler drew,
  the `position`, and in `places` each worker's generators and place in its stream or dataset. Under sample
  seeding also the loader's `seeds`, and `samples_before` the position. `counts` are the whole numbers that
  iterating assigns on a sampler or stream that has no state.
- `other_ranks`: their states, when Lightning saves for all.
- `random_after_held_batch`: the trainer's generators, if a framework had read one batch ahead.
"""

import base64
import json
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from slabloader.loader.progress import Cursor, DatasetSnapshot, WorkerState
from slabloader.loader.sampling.randomness import Snapshot

VERSION = 3

_SNAPSHOTS = ("latest", "earlier", "start", "before_last")


def encode_random(snapshot: Snapshot) -> dict[str, str]:
    return {name: base64.b64encode(zlib.compress(state, 1)).decode() for name, state in snapshot.items()}


def decode_random(encoded: dict[str, str]) -> Snapshot:
    return {name: zlib.decompress(base64.b64decode(text)) for name, text in encoded.items()}


def encode_worker(worker: WorkerState, is_stream: bool) -> dict[str, Any]:
    return {
        "random": encode_random(worker.random),
        "opening_random": encode_random(worker.opening_random if is_stream else {}),
        "cursor": _encode_cursor(worker.cursor),
    }


def decode_worker(encoded: dict[str, Any]) -> WorkerState:
    randoms = decode_random(encoded["random"]), decode_random(encoded["opening_random"])
    return WorkerState(*randoms, _decode_cursor(encoded["cursor"]))


def _encode_cursor(cursor: Cursor) -> dict[str, Any]:
    """Stores its fields by name, without those that are at their defaults."""
    fields = {
        name: value for name, value in cursor._asdict().items() if value != Cursor._field_defaults[name]
    }
    for name in fields.keys() & _SNAPSHOTS:
        state, consumed, crc, random = fields[name]
        fields[name] = [list(pickle.loads(state)) if state else None, consumed, crc, encode_random(random)]
    if cursor.opening is not None:
        fields["opening"] = encode_random(cursor.opening)
    return fields | ({"previous": _encode_cursor(cursor.previous)} if cursor.previous else {})


def _decode_cursor(encoded: dict[str, Any]) -> Cursor:
    fields = dict(encoded)
    for name in fields.keys() & _SNAPSHOTS:
        state, consumed, crc, random = fields[name]
        fields[name] = DatasetSnapshot(
            pickle.dumps(state) if state else b"", consumed, crc, decode_random(random)
        )
    for name in fields.keys() & {"first", "since", "older"}:
        fields[name] = tuple(fields[name])
    if "opening" in fields:
        fields["opening"] = decode_random(fields["opening"])
    if "previous" in fields:
        fields["previous"] = _decode_cursor(fields["previous"])
    return Cursor(**fields)


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Returns one rank's state in the form of the current version."""
    if state["version"] == VERSION:
        return state
    version, state = state["version"], _from_version_1(state) if state["version"] == 1 else state
    if (record := state["epoch"]) is None:
        return state
    places = [each | {"cursor": _with_older_checksum(each["cursor"], version)} for each in record["places"]]
    return state | {"epoch": record | {"places": places, "older": version}}


def _with_older_checksum(cursor: dict[str, Any], version: int) -> dict[str, Any]:
    if "previous" in cursor:
        return cursor | {"previous": _with_older_checksum(cursor["previous"], version)}
    return cursor | {"older": [version, cursor["consumed"]]} if cursor.get("consumed") else cursor


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    record = state["epoch"]
    if record is not None:
        record = record | {
            "places": [_upgraded_worker(each) for each in record["places"]],
            "in_order": not record["beyond"],
            "after_cut_short": False,
            "pending": [],
            "snapshot": None,
            "fingerprint_at": record["position"] - 1,
            "shard": None,
        }
    cut_short = record is not None and not record["finished"]
    return state | {"world_size": None, "dataset": None, "sampler_cut_short": cut_short, "epoch": record}


def _upgraded_worker(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no checksum. Its state is the latest, or the last epoch's if nothing was consumed."""
    consumed, ended, stream = old.get("consumed", 0), old.get("ended", False), old.get("stream")
    cursor: dict[str, Any] = {}
    if consumed or ended:
        cursor = {"consumed": consumed, "ended": ended, "checksum": None}
        cursor |= {"latest": [stream, consumed, None, old["random"]]} if stream else {}
    elif stream:
        cursor = {
            "previous": {"consumed": 1, "ended": not old.get("cut_short"), "latest": [stream, 1, None, {}]}
        }
    return {"random": old["random"], "opening_random": old.get("opening_random", {}), "cursor": cursor}


def is_in_mid_epoch(state: Mapping[str, Any]) -> bool:
    return state["epoch"] is not None and not state["epoch"]["finished"]


def _canonical(value: Any) -> Any:
    """The result survives a trip through JSON or YAML. What else a user's state holds is not checked."""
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
    if version not in range(1, VERSION + 1) or state.get("checksum") != _checksum(state):
        raise ValueError(
            "This loader state is damaged: its checksum does not match. Use an earlier checkpoint, or {} to "
            "start afresh."
        )
