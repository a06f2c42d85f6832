"""The generators inside a DataLoader's workers, which run some batches ahead of their rank.

After each batch a worker writes the generators that it has used to a ring buffer in shared memory. The rank
reads that only when it saves, and takes the entry of the last batch that it has received from each worker.
"""

import multiprocessing
import pickle
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from lightning_distinit.resume.generators import Generators, States, generators_of, get_states, set_states

_SLOT_BYTES = 32 * 1024
_HEADER = struct.Struct("qq")  # How many batches the worker has made, and the length of what follows.


def share_of(batches: int, worker: int, workers: int) -> int:
    """How many of an epoch's first batches a worker makes. torch deals them out in turn."""
    return len(range(worker, batches, workers))


class WorkerGenerators:
    """For one set of worker processes. Give them ``worker_init_fn`` and ``collate_fn`` when they start."""

    def __init__(self, loader: Any, restored: Sequence[States] = (), batches: int = 0) -> None:
        """The workers start from ``restored``, as if they had made an epoch's first ``batches`` already."""
        self._workers = loader.num_workers
        # A worker leads by prefetch_factor, and Lightning may hold one batch that it hasn't trained on.
        self._ring = _Ring(self._workers, depth=loader.prefetch_factor + 4)
        self._before_epoch = [0] * self._workers
        starts = [
            (share_of(batches, worker, self._workers), restored[worker] if restored else {})
            for worker in range(self._workers)
        ]
        for worker, (count, states) in enumerate(starts):
            self._ring.write(worker, count, states)
        writer = _Writer(self._ring, starts, loader.worker_init_fn, loader.collate_fn)
        self.worker_init_fn, self.collate_fn = writer.start, writer.collate

    def begin_epoch(self, requested: int) -> None:
        """Persistent workers finish all the batches that were ``requested`` in the last epoch."""
        for worker in range(self._workers):
            self._before_epoch[worker] += share_of(requested, worker, self._workers)

    def after(self, batches: int) -> list[States] | None:
        """Each worker's generators after the epoch's first ``batches``, or ``None`` if they are unknown."""
        return self._read(
            [before + share_of(batches, n, self._workers) for n, before in enumerate(self._before_epoch)]
        )

    def latest(self) -> list[States] | None:
        return self._read([self._ring.latest(worker) for worker in range(self._workers)])

    def _read(self, counts: list[int]) -> list[States] | None:
        entries = [self._ring.read(worker, count) for worker, count in enumerate(counts)]
        return None if None in entries else [entry or {} for entry in entries]


class _Ring:
    """The last few entries of each worker."""

    def __init__(self, workers: int, depth: int) -> None:
        self._depth, self._memory = depth, multiprocessing.RawArray("B", workers * depth * _SLOT_BYTES)

    def write(self, worker: int, count: int, states: States) -> None:
        slot, data = self._slot(worker, count), pickle.dumps(states)
        if len(data) > _SLOT_BYTES - _HEADER.size:
            data = b""
        _HEADER.pack_into(slot, 0, 0, 0)
        slot[_HEADER.size : _HEADER.size + len(data)] = data
        _HEADER.pack_into(slot, 0, count, len(data))

    def read(self, worker: int, count: int) -> States | None:
        slot = bytes(self._slot(worker, count))
        written, length = _HEADER.unpack_from(slot)
        return pickle.loads(slot[_HEADER.size :]) if written == count and length else None

    def latest(self, worker: int) -> int:
        return int(max(_HEADER.unpack_from(self._slot(worker, n))[0] for n in range(self._depth)))

    def _slot(self, worker: int, count: int) -> memoryview:
        start = (worker * self._depth + count % self._depth) * _SLOT_BYTES
        return memoryview(self._memory).cast("B")[start : start + _SLOT_BYTES]


@dataclass
class _Writer:
    """Runs in a worker, around the loader's own two functions."""

    ring: _Ring
    starts: list[tuple[int, States]]
    worker_init_fn: Callable[[int], None] | None
    collate_fn: Callable[[Any], Any]
    worker: int = 0
    count: int = 0
    generators: Generators = field(default_factory=dict)
    seeded: States = field(default_factory=dict)

    def start(self, worker: int) -> None:
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        self.generators = generators_of([getattr(get_worker_info(), "dataset", None), self.collate_fn])
        self.seeded = get_states(self.generators)
        self.worker, (self.count, restored) = worker, self.starts[worker]
        set_states(self.generators, restored)

    def collate(self, samples: Any) -> Any:
        batch = self.collate_fn(samples)
        self.count += 1
        # The others need no room in a checkpoint, as a new worker is seeded alike.
        used = {name: now for name, now in get_states(self.generators).items() if now != self.seeded[name]}
        self.ring.write(self.worker, self.count, used)
        return batch
