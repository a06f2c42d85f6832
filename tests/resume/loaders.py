"""The kinds of training data that projects have. Every sample draws from every generator."""

import random

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

BATCHES = 6


class Noise:
    """A transform with a generator of its own, as those of albumentations have."""

    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __call__(self):
        return self.generator.random()


class Augmented(Dataset):
    def __init__(self, batches=BATCHES):
        self.length, self.transforms = batches * 2 * dist.get_world_size(), [Noise()]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = [random.random(), np.random.rand() + self.transforms[0](), torch.rand(()).item()]
        return torch.tensor([index / 10, *noise], dtype=torch.float32)


class Stream(IterableDataset):
    """Shuffled with Python's generator, and of unknown length."""

    def __init__(self, batches=BATCHES):
        self.rank, self.samples = dist.get_rank(), batches * 2

    def __iter__(self):
        worker = get_worker_info()
        own = list(range(self.samples))[worker.id :: worker.num_workers] if worker else range(self.samples)
        for index in random.sample(own, len(own)):
            yield torch.tensor([index / 10, self.rank, random.random(), torch.rand(())])


class SizedStream(Stream):
    def __len__(self):
        return self.samples


class StatefulStream(IterableDataset):
    def __init__(self):
        self.rank, self.place = dist.get_rank(), 0

    def __iter__(self):
        while self.place < BATCHES * 2:
            self.place += 1
            yield torch.tensor([self.place / 10, self.rank, 0, 0])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class ResumesOnce:
    """No DataLoader. Its state applies to the next iterator only, even if that then has nothing left."""

    def __init__(self):
        self.place = self.start = 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < BATCHES:
            self.place += 1
            yield torch.rand(2, 4) + self.place + dist.get_rank()

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


def weighted(kind, **options):
    data = Augmented()
    return kind(data, 2, sampler=WeightedRandomSampler(range(1, len(data) + 1), len(data)), **options)


def own_generator(**options):
    data, generator = Augmented(), torch.Generator().manual_seed(3)
    return DataLoader(
        data, 2, sampler=RandomSampler(data, generator=generator), generator=generator, **options
    )


def stateful_sampler(**options):
    data = Augmented()
    return StatefulDataLoader(data, 2, sampler=StatefulDistributedSampler(data), **options)


def shuffled(batches=BATCHES, **options):
    return DataLoader(Augmented(batches), 2, shuffle=True, **options)


LOADERS = {
    "shuffled": shuffled,
    "weighted": lambda **options: weighted(DataLoader, **options),
    "own generator": own_generator,
    "stream": lambda **options: DataLoader(Stream(), 2, **options),
    "sized stream": lambda **options: DataLoader(SizedStream(), 2, **options),
    "cycle": lambda **options: [shuffled(**options), shuffled(4, **options)],
    "max size": lambda **options: CombinedLoader([shuffled(**options), shuffled(2, **options)], "max_size"),
    "min size": lambda **options: CombinedLoader([shuffled(9, **options), shuffled(**options)], "min_size"),
    "cycle of streams": lambda **options: [
        DataLoader(Stream(), 2, num_workers=1),
        DataLoader(Stream(4), 2, **options),
    ],
    "torchdata": lambda **options: StatefulDataLoader(Augmented(), batch_size=2, shuffle=True, **options),
    "torchdata's sampler": stateful_sampler,
    "torchdata's stream": lambda **options: StatefulDataLoader(StatefulStream(), 2),
    "own state": lambda **options: ResumesOnce(),
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
