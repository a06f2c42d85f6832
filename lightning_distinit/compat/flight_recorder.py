"""torch's record of recent collectives. gloo has one from torch 2.8, and NCCL has its own.

Any thread may read it. Where there is none, or it has another form, it counts as empty.
"""

import math
import os
import pickle
from dataclasses import dataclass
from typing import Any

import torch

_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
#: With one of these, torch would spend minutes on naming the frames of C++ stacks.
_NATIVE_STACKS = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
_BYTES = {"Bool": 1, "Byte": 1, "Half": 2, "BFloat16": 2, "Float": 4, "Int": 4, "Double": 8, "Long": 8}
_OPERATIONS = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "_broadcast_oop": "broadcast",
    "_reduce_oop": "reduce",
}


@dataclass(frozen=True)
class Entry:
    """One collective that this rank has begun."""

    backend: str
    operation: str
    number: int
    """Ranks pair up their collectives by this number. It is 0 outside the present default group."""
    size: int
    """In bytes, or 0 if that is unknown."""
    is_finished: bool
    frames: tuple[tuple[str, int, str], ...]
    """File, line and function, the innermost last. There are none if autograd's own thread has begun it."""


def group_counters() -> list[tuple[int, int]]:
    """For each group, the numbers of the collectives that were last begun and last finished.

    This is quick, but only a hint: gloo's collectives may finish out of order.
    """
    try:
        groups = [one for dump in _dumps(has_entries=False) for one in dump.get("pg_status", {}).values()]
        return [(int(g["last_enqueued_collective"]), int(g["last_completed_collective"])) for g in groups]
    except Exception:
        return []


def recent_entries(finished: int, unfinished: int) -> list[Entry]:
    """The oldest collectives that are unfinished, and the latest before them. This takes some 30 ms."""
    try:
        return [
            entry
            for dump in _dumps(has_entries=True)
            for entry in _select(dump.get("entries", []), finished, unfinished)
        ]
    except Exception:
        return []


def _dumps(*, has_entries: bool) -> list[dict[str, Any]]:
    has_stacks = has_entries and all(os.environ.get(name, "0") == "0" for name in _NATIVE_STACKS)
    dumps = filter(None, (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS))
    return [pickle.loads(dump(has_entries, has_stacks, False)) for dump in dumps]  # Our own process's bytes.


def _select(entries: list[dict[str, Any]], finished: int, unfinished: int) -> list[Entry]:
    # The record keeps the entries of groups that have been destroyed, under the same name.
    default = max((one["pg_id"] for one in entries if one["process_group"][1] == "default_pg"), default=None)
    first = next((n for n, one in enumerate(entries) if not _is_finished(one)), len(entries))
    return [_entry(one, default) for one in entries[max(0, first - finished) : first + unfinished]]


def _is_finished(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _entry(entry: dict[str, Any], default_group: int | None) -> Entry:
    backend, _, name = entry["profiling_name"].partition(":")
    is_paired = entry["pg_id"] == default_group and not entry.get("is_p2p")
    return Entry(
        backend=backend,
        operation=_OPERATIONS.get(name, name),
        number=entry["collective_seq_id"] if is_paired else 0,
        size=sum(map(math.prod, entry["input_sizes"])) * _BYTES.get("".join(entry["input_dtypes"][:1]), 0),
        is_finished=_is_finished(entry),
        frames=tuple((one["filename"], one["line"], one["name"]) for one in entry.get("frames", [])[::-1]),
    )
