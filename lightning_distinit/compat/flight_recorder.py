"""torch's record of recent collectives. gloo and NCCL each have one, by default from torch 2.11.

Any thread may read it. Where there is none, or it has another form, it counts as empty.
"""

import math
import os
import pickle
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from lightning_distinit.compat.patching import patch

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
#: With one of these, no watchdog retires NCCL's entries, and a dump would query events that have been freed.
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
#: With one of these, torch would spend minutes on naming the frames of C++ stacks.
_NATIVE_STACKS = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
_BYTES = {"Bool": 1, "Byte": 1, "Half": 2, "BFloat16": 2, "Float": 4, "Int": 4, "Double": 8, "Long": 8}
_OPERATIONS = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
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


class FlightRecorder:
    """Reads the record, and leaves out NCCL's entries where they can't be trusted.

    That is so once a CUDA graph has been captured. A captured collective takes a number and a replayed one
    doesn't, so the numbers of ranks that capture at different steps no longer pair up.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._has_captured, self._lock = False, threading.Lock()
        stock = torch.cuda.CUDAGraph.capture_begin

        @wraps(stock)
        def capture_begin(*args: Any, **kwargs: Any) -> None:
            self._has_captured = True
            stock(*args, **kwargs)

        patch(undo, torch.cuda.CUDAGraph, "capture_begin", capture_begin)

    def group_counters(self) -> list[tuple[int, int]]:
        """For each group, the numbers of the collectives that were last begun and last finished.

        This is quick, but only a hint: gloo's collectives may finish out of order.
        """
        return _counters(_DUMPS)

    def has_unfinished(self) -> bool:
        if self._has_captured and any(begun > finished for begun, finished in _counters(["nccl"])):
            return True
        return not all(entry.is_finished for entry in self.recent_entries(0, 1))

    def recent_entries(self, finished: int, unfinished: int) -> list[Entry]:
        """The oldest collectives that are unfinished, and the latest before them. This takes some 30 ms."""
        backends = ["gloo"] if self._has_captured or _is_any_set(_BLOCKING_WAIT) else ["gloo", "nccl"]
        try:
            with self._lock, ExitStack() as meanwhile:
                _keep_inductor_unloaded(meanwhile)
                dumps = _dumps(backends, has_entries=True)
            launches = [_launches(dump.get("entries", [])) for dump in dumps]
            return [entry for entries in launches for entry in _select(entries, finished, unfinished)]
        except Exception:
            return []


def _counters(backends: Iterable[str]) -> list[tuple[int, int]]:
    try:
        dumps = _dumps(backends, has_entries=False)
        groups = [one for dump in dumps for one in dump.get("pg_status", {}).values()]
        counters = [(int(g["last_enqueued_collective"]), int(g["last_completed_collective"])) for g in groups]
    except Exception:
        return []
    return [one for one in counters if one[0] >= 0]  # With a blocking wait, NCCL's stay at -1.


def _keep_inductor_unloaded(undo: ExitStack) -> None:
    """A dump asks whether torch has ``_inductor``, which imports it and dynamo.

    That takes seconds, and the script's own imports could meanwhile get modules that are half made.
    """
    stock, dumping = vars(torch)["__getattr__"], threading.get_ident()

    def get(name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == dumping:
            raise AttributeError(name)
        return stock(name)

    patch(undo, torch, "__getattr__", get)


def _is_any_set(switches: Iterable[str]) -> bool:
    return any(os.environ.get(name, "0") != "0" for name in switches)


def _dumps(backends: Iterable[str], *, has_entries: bool) -> list[dict[str, Any]]:
    has_stacks = has_entries and not _is_any_set(_NATIVE_STACKS)
    dumps = filter(None, (getattr(torch._C._distributed_c10d, _DUMPS[one], None) for one in backends))
    return [pickle.loads(dump(has_entries, has_stacks, False)) for dump in dumps]  # Our own process's bytes.


def _launches(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each coalesced call, such as ``batch_isend_irecv`` or an ``all_gather`` of uneven sizes.

    NCCL records each part of such a call, and then the whole, under the same numbers. Only the whole ever
    finishes, and only the parts say whether they are point-to-point.
    """
    launches: dict[tuple[int, int, int], dict[str, Any]] = {}
    for entry in entries:
        numbers = entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]
        part = launches.pop(numbers, entry)
        launches[numbers] = entry | {"is_p2p": part["is_p2p"]}
    return list(launches.values())


def _select(entries: list[dict[str, Any]], finished: int, unfinished: int) -> list[Entry]:
    # The record keeps the entries of groups that have been destroyed, under the same name.
    default = max((one["pg_id"] for one in entries if one["process_group"][1] == "default_pg"), default=None)
    first = next((n for n, one in enumerate(entries) if not _is_finished(one)), len(entries))
    return [_entry(one, default) for one in entries[max(0, first - finished) : first + unfinished]]


def _is_finished(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _entry(entry: dict[str, Any], default_group: int | None) -> Entry:
    backend, _, name = entry["profiling_name"].partition(":")
    is_paired = entry["pg_id"] == default_group and not entry["is_p2p"]
    return Entry(
        backend=backend,
        operation=_OPERATIONS.get(name, name),
        number=entry["collective_seq_id"] if is_paired else 0,
        size=sum(map(math.prod, entry["input_sizes"])) * _BYTES.get("".join(entry["input_dtypes"][:1]), 0),
        is_finished=_is_finished(entry),
        frames=tuple((one["filename"], one["line"], one["name"]) for one in entry.get("frames", [])[::-1]),
    )
