"""Persistent workers serve Lightning's loops and the user's own alike, before and after a resume."""

import multiprocessing
from functools import partial
from itertools import islice

import pytest
from lightning.pytorch import Callback

from tests.resume.loaders import LOADERS, WORKERS
from tests.resume.project import History, Model, Plan, attempt, train
from tests.support.forked import bare_ranks, succeed, values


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


class ReadsAfterEachValidation(Callback):
    def __init__(self, name, batches):
        self.name, self.batches = name, batches

    def on_validation_epoch_end(self, trainer, _):
        if not trainer.sanity_checking:
            list(islice(getattr(trainer, self.name), self.batches))


def resume_a_job_that_reads(name, batches, place, trainer):
    plan = Plan(workers="persistent", trainer=trainer)
    options = {"callbacks": [ReadsAfterEachValidation(name, batches)]}
    return train(plan, "whole", **options)[0], train(plan, "cut", {place}, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "batches", "place"),
    [
        ("train_dataloader", 1, ("step", 9)),
        ("train_dataloader", None, ("step", 9)),
        ("train_dataloader", None, ("save", 5)),
        ("val_dataloaders", None, ("step", 9)),
    ],
)
def test_the_batches_that_workers_made_for_a_callback_count_too(name, batches, place):
    (outcome,) = succeed(resume_a_job_that_reads, bare_ranks(1), name, batches, place, {})
    whole, cut = outcome.value
    assert "not exactly" not in outcome.output
    assert (cut.batches, cut.rows) == (whole.batches, whole.rows)


@pytest.mark.slow
def test_a_callbacks_loop_after_a_shortened_epoch_gets_a_warning():
    arguments = "train_dataloader", None, ("save", 1), {"limit_train_batches": 1}
    (outcome,) = succeed(resume_a_job_that_reads, bare_ranks(1), *arguments)
    assert "the generators in a loader's workers could not be saved" in outcome.output
