"""What exact resuming adds to a step, a checkpoint and a restart: python -m benchmarks.resuming

A step's cost is far below the noise of whole steps, so this times only the code that we put around a loader.
"""

import multiprocessing
import random
import time
import timeit
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_distinit.resume.loaders import TrackedLoader
from lightning_distinit.resume.seeking import seek
from lightning_distinit.resume.worker_generators import WorkerGenerators
from tests.resume.project import History, Plan, attempt
from tests.support.forked import bare_ranks, values

BATCHES = 20_000


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(BATCHES))


def microseconds(function, calls):
    return min(timeit.repeat(function, number=1, repeat=9)) / calls * 1e6


def added_in_rank(loader, keeps_last=False):
    tracked = TrackedLoader(loader, keeps_last=keeps_last)
    return microseconds(partial(list, tracked), BATCHES) - microseconds(partial(list, loader), BATCHES)


def added_in_worker():
    def draw(_):
        return random.random(), np.random.rand(), torch.rand(())

    workers = WorkerGenerators(DataLoader(range(1), num_workers=1, collate_fn=draw))
    workers.worker_init_fn(0)
    ours, stock = (
        microseconds(partial(lambda one: list(map(one, range(1000))), one), 1000)
        for one in (workers.collate_fn, draw)
    )
    return ours - stock


def seconds_to_skip(count):
    tracked = TrackedLoader(DataLoader(range(2 * count), shuffle=True, collate_fn=len))
    for _ in zip(range(count), tracked, strict=False):
        pass
    position, began = tracked.position(is_over=False), time.perf_counter()
    seek(TrackedLoader(tracked.loader), position, is_over=False, on_progress=lambda: None)
    return time.perf_counter() - began


def bytes_per_rank(workers):
    multiprocessing.set_start_method("fork", force=True)
    attempt(Plan(workers=workers, trainer={"max_epochs": 2}), History(), "run")
    return len(torch.load("run/stepstep=8.ckpt", weights_only=True)["data_position"]["ranks"][0])


def main():
    from benchmarks.resuming import bytes_per_rank  # By this name, not as a part of __main__.

    indexed, stream = DataLoader(range(BATCHES), collate_fn=len), DataLoader(Stream(), collate_fn=len)
    print(f"A batch, by index: {added_in_rank(indexed):.1f} us")
    print(f"A batch of a stream with no length and no workers: {added_in_rank(stream, True):.1f} us")
    print(f"A batch, in its worker: {added_in_worker():.1f} us")
    print(f"Skipping 100,000 batches: {seconds_to_skip(100_000):.2f} s")
    for workers in ("none", "two", "persistent"):
        size = values(bytes_per_rank, bare_ranks(2), workers)[0]
        print(f"A rank's state, workers {workers}: {size / 1000:.0f} KB")


if __name__ == "__main__":
    main()
