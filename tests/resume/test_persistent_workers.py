"""Persistent workers serve Lightning's loops and the user's own alike, before and after a resume."""

import gc
import multiprocessing
from functools import partial
from itertools import islice

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.resume.loaders import LOADERS, WORKERS, Augmented
from tests.resume.project import History, Model, Plan, attempt, train
from tests.support.forked import bare_ranks, succeed, values
from tests.support.model import make_trainer

TRAINING, VALIDATION = "train_dataloader", "val_dataloaders"
AFTER_VALIDATION = "on_validation_epoch_end"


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


class ValidatesWithTorchdata(Model):
    def val_dataloader(self):
        return LOADERS["torchdata"]()


def resume_and_read_a_loader_without_workers():
    plan = Plan(trainer={"max_steps": 8})
    run = partial(attempt, plan, History(), "cut", model=ValidatesWithTorchdata)
    return run(path=run({("step", 7)}), callbacks=[reader("on_train_end", VALIDATION, 1)])


def test_torchdata_keeps_an_iterator_even_without_workers():
    assert values(resume_and_read_a_loader_without_workers, bare_ranks(1)) == [None]


def count_workers_with_reloading(arguments):
    gc.disable()
    multiprocessing.set_start_method("fork", force=True)
    counts = []
    count = LambdaCallback(
        on_train_epoch_start=lambda *_: counts.append(len(multiprocessing.active_children()))
    )
    trainer = make_trainer(
        max_epochs=3, limit_val_batches=1.0, reload_dataloaders_every_n_epochs=1, callbacks=count, **arguments
    )
    trainer.fit(Model(Plan(workers="persistent"), History()))
    return [*counts, len(multiprocessing.active_children())]


def test_the_workers_of_a_replaced_loader_end_as_soon_as_with_stock():
    ours, stock = (
        values(count_workers_with_reloading, bare_ranks(1), arguments)[0]
        for arguments in ({}, {"strategy": "ddp", "plugin": False})
    )
    assert ours == stock and stock[-1] == 0


def reader(hook, name, batches=None):
    def read(trainer, _):
        if not trainer.sanity_checking:
            list(islice(getattr(trainer, name), batches))

    return LambdaCallback(**{hook: read})


def resume_a_job_that_reads(reading, place, loader="shuffled", trainer=None):
    plan = Plan(loader, "persistent", trainer=trainer or {})
    options = {"callbacks": [reader(*reading)]}
    return train(plan, "whole", **options)[0], train(plan, "cut", {place}, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reading", "place"),
    [
        ((AFTER_VALIDATION, TRAINING, 1), ("step", 9)),
        ((AFTER_VALIDATION, TRAINING), ("step", 9)),
        ((AFTER_VALIDATION, TRAINING), ("save", 5)),
        ((AFTER_VALIDATION, VALIDATION), ("step", 9)),
    ],
    ids=["one batch", "all batches", "saved between epochs", "validation"],
)
def test_the_batches_that_workers_made_for_a_callback_count_too(reading, place):
    (outcome,) = succeed(resume_a_job_that_reads, bare_ranks(1), reading, place)
    whole, cut = outcome.value
    assert "not exactly" not in outcome.output
    assert (cut.batches, cut.rows) == (whole.batches, whole.rows)


LOST = "the generators in a loader's workers could not be saved"
NOT_EXACT = {
    "short epochs": (LOST, (AFTER_VALIDATION, TRAINING), ("save", 3), "shuffled", {"limit_train_batches": 4}),
    "a stream": (LOST, (AFTER_VALIDATION, TRAINING, 1), ("save", 5), "stream"),
    "short validations": (
        LOST,
        (AFTER_VALIDATION, VALIDATION),
        ("step", 9),
        "shuffled",
        {"limit_val_batches": 1},
    ),
    "the callback starts the workers": (
        LOST,
        ("on_train_start", VALIDATION),
        ("step", 9),
        "shuffled",
        {"num_sanity_val_steps": 0},
    ),
    "during the epoch": (
        "this epoch may repeat or miss samples",
        ("on_train_start", TRAINING, 1),
        ("step", 3),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", NOT_EXACT.values(), ids=NOT_EXACT)
def test_a_loop_that_resuming_cannot_follow_gets_a_warning(case):
    reason, *arguments = case
    (outcome,) = succeed(resume_a_job_that_reads, bare_ranks(1), *arguments)
    assert outcome.output.count(reason) == 1


def resume_with_validation_loader(kind, is_random, is_shared):
    class Own(Model):
        def setup(self, stage):
            data = Augmented() if is_random else torch.eye(4).repeat(3, 1)
            self.loader = kind(data, 2, **WORKERS["persistent"])

        def train_dataloader(self):
            return self.loader if is_shared else super().train_dataloader()

        def val_dataloader(self):
            return self.loader

    plan = Plan(trainer={"max_epochs": 2, "use_distributed_sampler": False, "num_sanity_val_steps": 0})
    return train(plan, "whole", model=Own)[0].rows == train(plan, "cut", {("step", 9)}, model=Own)[0].rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_random", "is_shared", "is_exact"),
    [
        (StatefulDataLoader, True, False, False),
        (StatefulDataLoader, False, False, True),
        (DataLoader, True, True, True),
    ],
    ids=["torchdata", "torchdata without random transforms", "the training loader"],
)
def test_a_validation_loader_gets_a_warning_only_if_its_results_differ(kind, is_random, is_shared, is_exact):
    (outcome,) = succeed(resume_with_validation_loader, bare_ranks(1), kind, is_random, is_shared)
    assert (outcome.value, LOST not in outcome.output) == (is_exact, is_exact)
