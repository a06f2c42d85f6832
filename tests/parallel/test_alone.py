"""Before any group exists: in a single process, and in one of a launch's ranks."""

import os
import random
import sys

import numpy
import pytest
import torch

import lightning_distinit as distinit
from lightning_distinit.launch import exports
from lightning_distinit.parallel.seeding import derive
from tests.support.forked import bare_ranks, slurm_ranks, values
from tests.support.processes import ROOT, run

WITHOUT_TORCH = [sys.executable, ROOT / "tests/parallel/without_torch.py"]


def test_a_single_process_needs_neither_a_group_nor_torch():
    finished = run(WITHOUT_TORCH, timeout=30)
    assert finished.output.splitlines() == ["0 1 True False 5 [0]", "None", "1", "[2]", "[3]"]


@pytest.mark.parametrize("ranks", [bare_ranks, slurm_ranks])
def test_a_rank_knows_its_place_from_the_first_line_and_never_pretends_to_be_alone(ranks):
    finished = run(WITHOUT_TORCH, ranks(3)[2], timeout=30)
    place, *errors = finished.output.splitlines()
    assert place == "2 3 False True None [0, 1, 2]"
    for name, error in zip(("barrier", "broadcast", "all_gather", "gather"), errors, strict=True):
        assert error.startswith(f"{name}() needs a process group, and rank 2 of 3 has none. Call")


def test_a_child_of_one_of_lightnings_own_ranks_answers_for_it():
    variables = {}
    exports.export(variables, {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2}, f"{os.getpid()}@parent")
    finished = run(WITHOUT_TORCH, variables, timeout=30)
    assert finished.output.startswith("1 2 False True None [0, 1]\n")


def test_main_only_asks_at_each_call(monkeypatch):
    class Writer:
        @distinit.main_only
        def write(self, text, *, end):
            return text + end

    assert (Writer().write("a", end="b"), Writer.write.__name__) == ("ab", "write")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Writer().write("a", end="b") is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distinit.broadcast("a", src=1), "src=1 is not a rank of this group of 1. Pass 0."),
        (lambda: distinit.gather("a", dst=-1), "dst=-1 is not a rank"),
        (lambda: distinit.get_rank("data"), "group='data' is not a process group"),
        (lambda: distinit.main_only(0), "main_only got 0"),
        (lambda: distinit.set_seed(-1), "seed=-1 is not a seed. Pass an integer from 0 to 4294967295."),
        (lambda: distinit.set_seed(2**32), "seed=4294967296 is not a seed"),
        (lambda: distinit.set_seed("1"), "seed='1' is not a seed"),
        (lambda: distinit.set_seed(True), "seed=True is not a seed"),
        (lambda: distinit.set_seed(0, per_rank="data"), "per_rank='data' is no switch"),
        (lambda: distinit.set_seed(0, coordinate="data"), "coordinate='data' is not a coordinate"),
        (lambda: distinit.set_seed(0, per_rank=True, coordinate=0), "Pass only one"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def draws(seed, **how):
    return distinit.set_seed(seed, **how), random.random(), numpy.random.random(), torch.rand(2).tolist()


def seed_in_every_way():
    column = distinit.Layout({"pipe": 2, "data": -1}).coordinate("data")
    shared = [draws(0), draws(numpy.int64(0)), draws(1)]
    own = [draws(seed, per_rank=True) for seed in (0, 1, 2**32 - 1)]
    assert draws(own[0][0]) == own[0]
    by_column = draws(0, coordinate=column)
    sys.modules["numpy"] = None
    assert distinit.set_seed(3) == torch.initial_seed() == 3
    return shared, own, by_column


def test_seeds_are_shared_or_differ_as_asked():
    shared, own, by_column = zip(*values(seed_in_every_way, bare_ranks(4)), strict=True)
    assert all(found == shared[0] for found in shared)
    assert shared[0][0] == shared[0][1] != shared[0][2]
    for generator in zip(*(drawn for rank in own for drawn in rank), strict=True):
        assert len(set(map(str, generator))) == 12
    assert by_column[0] == by_column[2] != by_column[1] == by_column[3]


@pytest.mark.parametrize("first", [0, 1234, 2**32 - 10_000])
def test_no_two_of_100_000_ranks_and_10_000_neighbouring_seeds_collide(first):
    assert [derive(first, rank) for rank in range(100_000)] == [
        (derive(first, 0) + rank) % 2**32 for rank in range(100_000)
    ]
    starts = sorted(derive(seed, 0) for seed in range(first, first + 10_000))
    assert min(numpy.diff([*starts, starts[0] + 2**32])) >= 100_000
    assert first > 10_000 or 100_000 <= starts[0] < starts[-1] <= 2**32 - 100_000  # Nor with a shared seed.
