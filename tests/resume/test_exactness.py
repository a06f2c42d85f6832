"""A job that is stopped anywhere, any number of times, ends as if it had never been."""

import os
import random

import pytest

from tests.resume.loaders import LOADERS, WORKERS
from tests.resume.project import Plan, train
from tests.support.forked import bare_ranks, succeed

#: More plans, for a longer search: RESUME_PLANS=200 pytest -m slow tests/resume/test_exactness.py
PLANS = int(os.environ.get("RESUME_PLANS", len(LOADERS)))
WARNING = "not exactly as if"


def draw_plan(seed):
    """Each kind of loader gets its turn."""
    draw, loader = random.Random(seed), list(LOADERS)[seed % len(LOADERS)]
    accumulation = draw.choice([1, 1, 2, 4])
    trainer = {"accumulate_grad_batches": accumulation, "num_sanity_val_steps": draw.choice([0, 2])}
    trainer |= draw.choice([{}, {}, {"val_check_interval": 4}, {"check_val_every_n_epoch": 2}])
    trainer |= draw.choice(
        [{}, {}, {"max_steps": 16 // accumulation, "max_epochs": -1}, {"limit_train_batches": 4}]
    )
    trainer |= draw.choice([{}, {}, {}, {"reload_dataloaders_every_n_epochs": draw.choice([1, 2])}])
    trainer["enable_progress_bar"] = draw.random() < 0.3
    scheduler = draw.choice(["plateau", "cosine", "step"])
    return Plan(loader, draw.choice(list(WORKERS)), scheduler, draw.choice([1, 2, 3]), trainer=trainer)


def compare(plan, seed):
    whole, _ = train(plan, "whole")
    draw = random.Random(seed)
    places = {(kind, draw.randint(1, count)) for kind, count in whole.events.items() for _ in range(2)}
    places |= {("save", draw.randint(1, whole.events["save"])) for _ in range(2)}
    print(plan, sorted(places))
    return whole, *train(plan, "cut", places)


def check(plan, seed, ranks=2):
    for outcome in succeed(compare, bare_ranks(ranks), plan, seed):
        whole, cut, attempts = outcome.value
        print(outcome.output[-3000:])
        assert attempts >= 3
        assert "lightning-distinit: Training goes on" not in outcome.output
        assert "raised" not in outcome.output
        assert cut.batches == whole.batches
        assert cut.rows == whole.rows
        assert cut.result == whole.result


def test_an_ordinary_job():
    check(Plan(workers="two", scheduler="cosine"), 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(PLANS))
def test_a_drawn_job(seed):
    check(draw_plan(seed), seed)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_other_numbers_of_ranks(ranks):
    """A sum over three ranks depends on the order of DDP's buckets."""
    check(Plan(every_n_steps=1), 1, ranks)
