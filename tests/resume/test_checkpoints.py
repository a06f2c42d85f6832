"""What the state for exact resuming does to a checkpoint, and to a job that is never interrupted."""

import sys
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback

from tests.resume.project import History, Model, Plan, attempt, train
from tests.support.actions import ask_to_stop
from tests.support.forked import bare_ranks, succeed, values
from tests.support.processes import run

slow = pytest.mark.slow
PLAN = Plan(trainer={"max_epochs": 2})


def with_and_without(plan):
    return train(plan, "on")[0], train(replace(plan, strategy={"exact_resume": False}), "off")[0]


@slow
@pytest.mark.parametrize(
    ("loader", "workers"), [("own generator", "persistent"), ("cycle", "two"), ("stream", "none")]
)
def test_the_option_changes_nothing_in_an_uninterrupted_job(loader, workers):
    for on, off in values(with_and_without, bare_ranks(2), replace(PLAN, loader=loader, workers=workers)):
        assert on == off and len(on.batches) == 12


def train_in(folder):
    attempt(replace(PLAN, workers="persistent"), History(), folder)


def test_a_checkpoint_is_small_and_loads_without_the_package(tmp_path):
    succeed(train_in, bare_ranks(2), tmp_path)
    script = """
import sys, torch
sys.modules["lightning_distinit"] = sys.modules["lightning"] = None
print(*map(len, torch.load("stepstep=8.ckpt", weights_only=True)["data_position"]["ranks"]))"""
    finished = run([sys.executable, "-c", script], cwd=tmp_path)
    assert [10_000 < int(size) < 50_000 for size in finished.output.split()] == [True, True], finished.output


def check_exact(case):
    for outcome in succeed(case, bare_ranks(2)):
        whole, cut = outcome.value
        assert "not exactly" not in outcome.output
        assert (cut.batches, cut.rows) == (whole.batches, whole.rows)
        assert cut.result["weights"] == whole.result["weights"]


class SavesAtStart(Callback):
    def on_train_start(self, trainer, _):
        trainer.save_checkpoint("again.ckpt")
        raise SystemExit


def save_again_before_the_first_step():
    history = History()
    path = attempt(PLAN, history, "cut", {("step", 3)})
    with pytest.raises(SystemExit):
        attempt(PLAN, history, "cut", path=path, callbacks=[SavesAtStart()])
    attempt(PLAN, history, "cut", path="again.ckpt")
    return train(PLAN, "whole")[0], history


class KeepsTrainer(Callback):
    def on_fit_end(self, trainer, _):
        self.trainer = trainer


def save_after_the_fit_and_train_longer():
    history, keeper = History(), KeepsTrainer()
    attempt(replace(PLAN, trainer={"max_epochs": 1}), history, "cut", callbacks=[keeper])
    torch.rand(1)
    keeper.trainer.save_checkpoint("after.ckpt")
    attempt(PLAN, history, "cut", path="after.ckpt")
    return train(PLAN, "whole")[0], history


class Averaged(Model):
    """It validates with other weights than it trains, as callbacks for moving averages make a model do."""

    def on_validation_start(self):
        self.swap()

    def on_validation_end(self):
        self.swap()

    def swap(self):
        for one in self.parameters():
            one.data.neg_()


class StopsInSanityCheck(Callback):
    has_stopped = False

    def on_validation_batch_start(self, trainer, *_):
        if trainer.sanity_checking and not self.has_stopped:
            self.has_stopped = True
            ask_to_stop()


def stop_while_other_weights_are_in_place():
    plan = replace(PLAN, trainer={"max_epochs": 2, "val_check_interval": 4})
    cut, attempts = train(plan, "cut", {("validation", 1)}, model=Averaged, callbacks=[StopsInSanityCheck()])
    assert attempts == 3
    return train(plan, "whole", model=Averaged)[0], cut


def stop_between_later_epochs_with_persistent_workers():
    plan = replace(PLAN, workers="persistent", trainer={"check_val_every_n_epoch": 3})
    return train(plan, "whole")[0], train(plan, "cut", {("step", 12)})[0]


class Manual(Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def optimize_manually():
    plan, places = replace(PLAN, scheduler="step"), {("step", 3), ("save", 4), ("validation", 4)}
    return train(plan, "whole", model=Manual)[0], train(plan, "cut", places, model=Manual)[0]


@slow
@pytest.mark.parametrize(
    "case",
    [
        save_again_before_the_first_step,
        save_after_the_fit_and_train_longer,
        stop_while_other_weights_are_in_place,
        stop_between_later_epochs_with_persistent_workers,
        optimize_manually,
    ],
)
def test_it_resumes_exactly(case):
    check_exact(case)
