"""A seed for each rank holds under a Trainer, and leaves the data as it was."""

import gc
import json
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset, Sampler, SubsetRandomSampler, random_split

import lightning_distinit as distinit
from tests.consistency.cases import Model, assert_silent, assert_warned_once, data, outcomes, rank, trainer
from tests.resume import project
from tests.resume.loaders import WORKERS, Augmented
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
        Path(f"noise{self.global_rank}").write_text(json.dumps([self.seen, self.noise]))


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


class Shuffling(Sampler):
    """It draws from all three global generators."""

    def __len__(self):
        return 12

    def __iter__(self):
        order = np.random.permutation(torch.randperm(12).numpy()).tolist()
        return iter(random.sample(order, 12))


class Sampled(Noisy):
    def train_dataloader(self):
        return data(12, sampler=Shuffling())


def seed():
    seed_everything(1, verbose=False)
    distinit.set_seed(5, per_rank=True)


def users_sampler():
    class Counting(Sampled):
        def on_train_start(self):
            assert len(self.trainer.fit_loop._data_source.dataloader()) == 6

    return own(model=Counting())


def users_sampler_with_one_seed():
    seed_everything(1, verbose=False)
    return fit(Sampled())


def two_samplers():
    class Pairing(Noisy):
        def train_dataloader(self):
            return [data(12, sampler=Shuffling()) for _ in range(2)]

        def training_step(self, batch):
            return super().training_step(torch.cat(batch))

    return own(model=Pairing())


def iterable():
    class Files(IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(8), 8)[rank() :: 2])

    for _ in range(2):
        seed()
        trainer().fit(Model(), DataLoader(Files(), 2))


def after_the_tuner():
    seed()
    Tuner(fitter := trainer()).lr_find(model := Noisy(), num_training=2, update_attr=False)
    model.noise.clear()
    fitter.fit(model)
    return model.seen, model.noise


def after_the_finder():
    seen, noise = own(callbacks=[LearningRateFinder(num_training_steps=2, update_attr=False)])
    return seen, noise[-12:]


class Splitting(Noisy):
    def val_dataloader(self):
        return DataLoader(random_split(range(20), [8, 12])[1], 2)

    def validation_step(self, batch):
        pass


def late_splits():
    """The checks would report any split that differs."""

    class Estimating(Splitting):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    own(model=Splitting())
    own(model=Estimating(), num_sanity_val_steps=1)
    return own(model=Splitting(), reload_dataloaders_every_n_epochs=1)


def reloading():
    """Returns what the hooks drew, and how many of their loaders were alive at the end."""
    drawn, alive, counts = [], weakref.WeakSet(), []

    class Generating(Noisy):
        def train_dataloader(self):
            drawn.append(torch.rand(()).item())
            alive.add(sampler := Shuffling())
            return data(12, sampler=sampler)

        val_dataloader = train_dataloader

        def validation_step(self, batch):
            pass

        def on_train_end(self):
            gc.collect()
            counts.append(len(alive))

    seed()
    trainer(max_epochs=4, reload_dataloaders_every_n_epochs=1).fit(Generating())
    return drawn, counts


def two_fits():
    own()
    drawn = torch.rand(()).item(), random.random(), np.random.rand()
    return drawn, fit()[1], shared()[1]


@pytest.mark.slow
def test_whatever_decides_the_data_draws_alike_on_all_ranks():
    noisy = [users_sampler, two_samplers, after_the_tuner, after_the_finder, late_splits, two_fits]
    told = outcomes([*noisy, users_sampler_with_one_seed, iterable, reloading])
    assert_warned_once(told.pop(iterable), "Files chooses its own order")
    for one in told.values():
        assert_silent(one)
    got = {case: [one.value for one in ranks] for case, ranks in told.items()}
    for case in noisy:
        assert got[case][0][1], case
        assert not set(got[case][0][1]) & set(got[case][1][1]), case
    first, second = (seen for seen, _ in got[users_sampler])
    assert sorted(first[:6] + second[:6]) == sorted(first[6:] + second[6:]) == list(range(12))
    assert first[:6] != first[6:]
    assert [first[:6], second[:6]] == [seen[:6] for seen, _ in got[users_sampler_with_one_seed]]
    seen = got[two_samplers][0][0]
    assert seen[0::4] != seen[2::4]
    assert got[two_fits][0][::2] == got[two_fits][1][::2]
    (drawn, alive), other = got[reloading]
    assert (len(set(drawn)), alive) == (8, [2])
    assert other == (drawn, alive)


def spawn():
    own(model=Sampled(), devices=2, strategy={"start_method": "spawn"})


def fork_with_no_shared_seed():
    distinit.set_seed(5, per_rank=True)
    fit(Sampled(), devices=2, strategy={"start_method": "fork"})


@pytest.mark.slow
@pytest.mark.parametrize("script", [spawn, fork_with_no_shared_seed])
def test_ranks_that_lightning_starts_from_one_process(start, tmp_path, script):
    job = start(launcher=[{}], command=python(script))
    assert job.finish(120) == [0], job.output
    seen, noise = zip(
        *(json.loads((tmp_path / f"noise{rank}").read_text()) for rank in range(2)), strict=True
    )
    assert sorted(seen[0] + seen[1]) == sorted([*range(12)] * 2)
    assert len(noise[0]) == 18
    assert not set(noise[0]) & set(noise[1])


class OwnNoise(project.Model):
    def __init__(self, plan, history):
        super().__init__(plan, history)
        distinit.set_seed(5, per_rank=True)

    def train_dataloader(self):
        if self.plan.loader == "sampled":
            return DataLoader(Augmented(12), 2, sampler=Shuffling(), **WORKERS[self.plan.workers])
        return super().train_dataloader()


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
        project.Plan(loader="sampled", workers="persistent"),
        project.Plan(loader="sampled", trainer={"reload_dataloaders_every_n_epochs": 2}),
    ],
    ids=["loader made early", "reloading", "own sampler", "own sampler, reloading"],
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
