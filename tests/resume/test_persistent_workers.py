"""Resuming starts a loader's persistent workers before Lightning would. The user must not notice."""

import multiprocessing
from functools import partial

import pytest
from lightning.pytorch import Callback

from tests.resume.loaders import LOADERS, WORKERS
from tests.resume.project import History, Model, Plan, attempt
from tests.support.forked import bare_ranks, values


class ValidatesOnItsKindOfLoader(Model):
    def val_dataloader(self):
        return LOADERS[self.plan.loader](**WORKERS[self.plan.workers])


class ReadsLoaders(Callback):
    """As a callback does that logs some samples. It also keeps the Trainer, as a script does."""

    def on_train_end(self, trainer, _):
        self.trainer = trainer
        self.batches = [len(list(one)) for one in (trainer.train_dataloader, trainer.val_dataloaders)]


def resume_after_the_last_validation(loader):
    plan = Plan(loader, "persistent", trainer={"max_steps": 8})
    whole, resumed = ReadsLoaders(), ReadsLoaders()
    run = partial(attempt, plan, History(), model=ValidatesOnItsKindOfLoader)
    path = run("cut", {("step", 7)})
    run("cut", path=path, callbacks=[resumed])
    workers = len(multiprocessing.active_children())
    run("whole", callbacks=[whole])
    return whole.batches, resumed.batches, workers


@pytest.mark.parametrize("loader", ["shuffled", "stream", "torchdata"])
def test_the_loaders_give_all_their_batches_and_the_workers_end_with_the_fit(loader):
    ((whole, resumed, workers),) = values(resume_after_the_last_validation, bare_ranks(1), loader)
    assert min(whole) > 0
    assert (resumed, workers) == (whole, 0)
