"""A loader goes back to its position, in one process and without a Trainer."""

import logging
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from lightning_distinit.resume import rank_states, seeking
from lightning_distinit.resume.fingerprints import fingerprint
from lightning_distinit.resume.generators import generators_of, get_states, set_states
from lightning_distinit.resume.loaders import Position, TrackedLoader


class Counted:
    def __init__(self, length):
        self.length, self.loads = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loads += 1
        return index


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def interrupt(loader, batches):
    """The position as a checkpoint gives it back, and the batches that follow it."""
    tracked = TrackedLoader(loader)
    iterator = iter(tracked)
    list(islice(iterator, batches))
    saved = rank_states.pack(vars(tracked.position(is_over=False)))
    return Position(**rank_states.unpack(saved)), [batch.tolist() for batch in islice(iterator, 50)]


def resume(loader, position):
    tracked = TrackedLoader(loader)
    problems = seeking.seek(tracked, position, is_over=False, on_progress=lambda: None)
    return problems, [batch.tolist() for batch in islice(tracked, 50)]


@given(st.integers(1, 40), st.integers(1, 5), st.booleans(), st.integers(0, 2**31), st.data())
def test_any_shuffled_loader_goes_on_from_any_batch(length, size, drop_last, seed, data):
    def new_loader():
        return DataLoader(range(length), size, shuffle=True, drop_last=drop_last)

    torch.manual_seed(seed)
    position, rest = interrupt(new_loader(), data.draw(st.integers(0, len(new_loader()))))
    torch.manual_seed(seed + 1)
    problems, resumed = resume(new_loader(), position)
    assert problems == []
    assert resumed == rest if position.batches else len(resumed) == len(rest)


def test_skipping_100000_indices_loads_no_sample():
    position, rest = interrupt(DataLoader(Counted(101_000), 1000, shuffle=True), 100)
    samples = Counted(101_000)
    assert resume(DataLoader(samples, 1000, shuffle=True), position) == ([], rest)
    assert samples.loads == 1000


def test_another_order_is_noticed():
    position, _ = interrupt(DataLoader(Stream([0, 1, 2, 3, 4, 5])), 4)
    (problem,), _ = resume(DataLoader(Stream([0, 1, 3, 2, 4, 5])), position)
    assert "doesn't come as it did before" in problem


def test_data_that_has_found_its_own_place_loses_no_batch():
    position, rest = interrupt(DataLoader(Stream(range(8))), 3)
    assert resume(DataLoader(Stream(range(3, 8))), position)[1] == rest


def test_a_long_replay_shows_progress(monkeypatch, caplog):
    position, _ = interrupt(DataLoader(Stream(range(100))), 50)
    monkeypatch.setattr(seeking, "time", type("Clock", (), {"monotonic": count().__next__}))
    with caplog.at_level(logging.INFO, "lightning_distinit"):
        resume(DataLoader(Stream(range(100))), position)
    first, second = caplog.messages
    assert "batch 5 of 50, about 0:00:45 left" in first and "batch 35 of 50" in second


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(0), lambda one: one.gauss(0, 1)),
        (np.random.RandomState(0), lambda one: one.randn()),
        (np.random.default_rng(0), lambda one: one.random()),
        (np.random.Generator(np.random.Philox(0)), lambda one: one.random()),
        (torch.Generator(), lambda one: torch.rand((), generator=one).item()),
    ],
)
def test_a_generator_that_a_data_set_holds_is_saved_as_plain_data(generator, draw):
    loader = DataLoader(Stream({"transforms": [generator]}))
    draw(generator)
    saved, expected = rank_states.pack(get_states(generators_of(loader))), draw(generator)
    set_states(generators_of(loader), rank_states.unpack(saved, weights_only=True))
    assert draw(generator) == expected


def test_a_fingerprint_sees_tokens_between_padding():
    def batch(token):
        return {"ids": torch.nn.functional.pad(torch.full((64, 8), token), (0, 504)), "other": object()}

    assert fingerprint(batch(1)) == fingerprint(batch(1)) != fingerprint(batch(2))
