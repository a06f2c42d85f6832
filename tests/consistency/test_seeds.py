"""A seed for each rank holds under a Trainer, and leaves the data as it was."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader, SubsetRandomSampler, random_split

import lightning_distinit as distinit
from tests.consistency.cases import Model, assert_silent, outcomes, trainer
from tests.resume import project
from tests.support.forked import bare_ranks, succeed
from tests.support.scripts import python


class Noisy(Model):
    def __init__(self):
        super().__init__()
        self.seen, self.noise = [], []

    def train_dataloader(self):
        return DataLoader(random_split(range(20), [8, 12])[0], 2, shuffle=True)

    def training_step(self, batch):
        self.seen += batch.tolist()
        self.noise += [torch.rand(()).item(), random.random(), np.random.rand()]
        return self(batch)

    def on_train_end(self):
        Path(f"noise{self.global_rank}").write_text(json.dumps(self.noise))


def fit(model=None, **arguments):
    model = model or Noisy()
    trainer(max_epochs=2, **arguments).fit(model)
    return model.seen, model.noise


def shared():
    seed_everything(1, verbose=False)
    return fit()


def own(**arguments):
    seed_everything(1, verbose=False)
    distinit.set_seed(5, per_rank=True)
    return fit(**arguments)


def own_again():
    return own()


def overruled():
    distinit.set_seed(5, per_rank=True)
    return shared()


def chosen_in_a_hook():
    class Choosing(Noisy):
        def on_fit_start(self):
            torch.manual_seed(9)

    return own(model=Choosing())[1][::3]


def random_sampler():
    class Sampling(Noisy):
        def train_dataloader(self):
            return DataLoader(range(20), 2, sampler=SubsetRandomSampler(range(12)))

    return own(model=Sampling())[0]


def test_the_noise_differs_and_the_data_does_not():
    told = outcomes([shared, own, own_again, overruled, chosen_in_a_hook, random_sampler])
    for one in told.values():
        assert_silent(one)
    got = {case: [one.value for one in ranks] for case, ranks in told.items()}
    assert got[shared][0][1] == got[shared][1][1]
    assert not set(got[own][0][1]) & set(got[own][1][1])
    assert [seen for seen, _ in got[own]] == [seen for seen, _ in got[shared]]
    assert got[own_again] == got[own]
    assert got[overruled] == got[shared]
    assert got[chosen_in_a_hook][0] == got[chosen_in_a_hook][1]
    first, second = got[random_sampler]
    assert sorted(first[:6] + second[:6]) == sorted(first[6:] + second[6:]) == list(range(12))
    assert first[:6] != first[6:]


def spawn():
    own(devices=2, strategy={"start_method": "spawn"})


@pytest.mark.slow
def test_ranks_that_lightning_spawns(start, tmp_path):
    job = start(launcher=[{}], command=python(spawn))
    assert job.finish(120) == [0], job.output
    first, second = (json.loads((tmp_path / f"noise{rank}").read_text()) for rank in range(2))
    assert len(first) == 12
    assert not set(first) & set(second)


class OwnNoise(project.Model):
    def __init__(self, plan, history):
        super().__init__(plan, history)
        distinit.set_seed(5, per_rank=True)


def whole_and_interrupted(plan):
    places = {("step", 2), ("save", 3), ("validation", 2), ("step", 9)}
    return project.train(plan, "whole", model=OwnNoise)[0], *project.train(
        plan, "cut", places, model=OwnNoise
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        project.Plan(scheduler="cosine"),
        project.Plan(trainer={"reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=["loader made early", "reloading"],
)
def test_a_resumed_job_stays_exact(plan):
    ranks = succeed(whole_and_interrupted, bare_ranks(2), plan)
    for one in ranks:
        whole, cut, attempts = one.value
        assert attempts >= 4
        assert cut.batches == whole.batches
        assert cut.rows == whole.rows
        assert cut.result == whole.result
        assert "The ranks" not in one.output
    first, second = ({noise for *_, noise in one.value[0].batches} for one in ranks)
    assert not first & second
