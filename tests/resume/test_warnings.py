"""What can't be exact gets one warning, from rank 0, and training goes on to its end."""

from contextlib import suppress
from dataclasses import replace

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader

from tests.resume.loaders import Augmented
from tests.resume.project import History, Model, Plan, attempt
from tests.support import internals
from tests.support.forked import bare_ranks, succeed

WARNING = "Training goes on, but not exactly as if it had never stopped"
PLAN = Plan(scheduler="step", trainer={"max_epochs": 2})
STOP = {("step", 3)}


def finish(path, plan=PLAN, **options):
    history = History()
    assert attempt(plan, history, "run", path=path, **options) is None
    return history


def stop_and_finish(plan=PLAN, **options):
    return finish(attempt(PLAN, History(), "run", STOP), plan, **options)


def another_seed():
    return stop_and_finish(replace(PLAN, seed=2))


class SmallerBatches(Model):
    def train_dataloader(self):
        return DataLoader(Augmented(), 1, shuffle=True)


def another_batch_size():
    return stop_and_finish(model=SmallerBatches)


def other_workers():
    return stop_and_finish(replace(PLAN, workers="two"))


def saved_with_the_option_off():
    return finish(attempt(replace(PLAN, strategy={"exact_resume": False}), History(), "run", STOP))


class Saver(Callback):
    def __init__(self, hook):
        setattr(self, hook, self.save)

    def save(self, trainer, *_):
        if trainer.fit_loop.epoch_loop.total_batch_idx == 2:
            trainer.save_checkpoint("own.ckpt")


def saved_in_the_middle_of_a_step():
    attempt(PLAN, History(), "first", callbacks=[Saver("on_after_backward")])
    return finish("own.ckpt")


def saved_while_accumulating():
    plan = replace(PLAN, trainer={"max_epochs": 2, "accumulate_grad_batches": 2})
    attempt(plan, History(), "first", callbacks=[Saver("on_train_batch_end")])
    return finish("own.ckpt", plan)


class Fails(Model):
    def training_step(self, batch, index):
        if index == 3:
            raise ZeroDivisionError
        return super().training_step(batch, index)


def saved_after_an_exception():
    with suppress(ZeroDivisionError):
        attempt(PLAN, History(), "first", model=Fails, callbacks=[OnExceptionCheckpoint(".", "own")])
    return finish("own.ckpt")


class SavesAlone(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero and trainer.global_step == 3:
            trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(), "own.ckpt")


def saved_by_rank_0_alone():
    internals.set_deadline("RANK_STATES", 0.2)
    attempt(PLAN, History(), "first", callbacks=[SavesAlone()])
    return finish("own.ckpt")


class WorksAfterEachBatch(Model):
    def on_train_batch_end(self, *_):
        pass


def a_hook_that_needs_the_batch():
    path = attempt(PLAN, History(), "run", {("save", 1)}, model=WorksAfterEachBatch)
    return finish(path, model=WorksAfterEachBatch)


CASES = {
    another_seed: "the seed changed",
    another_batch_size: "the batch size or the number of samples changed",
    other_workers: "num_workers was 0",
    saved_with_the_option_off: "it has no state of the generators",
    saved_in_the_middle_of_a_step: "it was saved in optimizer_step, not at the end of a batch",
    saved_while_accumulating: "it was saved between two optimizer steps",
    saved_after_an_exception: "it was saved in on_exception",
    saved_by_rank_0_alone: "not every rank took part",
    a_hook_that_needs_the_batch: "LightningModule.on_train_batch_end had not yet run",
}


def check_warning(outcomes, reason):
    (line,) = [line for one in outcomes for line in one.output.splitlines() if WARNING in line]
    assert line in outcomes[0].output and reason in line
    assert all(one.value.result["steps"][1] == 2 for one in outcomes)
    assert all(one.value.result["weights"] == outcomes[0].value.result["weights"] for one in outcomes)


@pytest.mark.parametrize(
    "case", [pytest.param(one, marks=() if one is another_seed else pytest.mark.slow) for one in CASES]
)
def test_one_warning_gives_the_reason(case):
    check_warning(succeed(case, bare_ranks(2)), CASES[case])


def stop_in(folder):
    attempt(PLAN, History(), folder, STOP)


@pytest.mark.slow
def test_another_world_size(tmp_path):
    succeed(stop_in, bare_ranks(1), tmp_path)
    check_warning(succeed(finish, bare_ranks(2), tmp_path / "stop.ckpt"), "the world size changed")


class KeepsOutputs(Model):
    """The list is in no checkpoint."""

    def on_train_start(self):
        self.outputs = []

    def training_step(self, batch, index):
        self.outputs.append(index)
        return super().training_step(batch, index)

    def on_train_epoch_end(self):
        self.log("highest", float(max(self.outputs)))
        self.outputs.clear()


def stop_before_the_epochs_hooks():
    path = attempt(PLAN, History(), "run", {("validation", 1)}, model=KeepsOutputs)
    return finish(path, model=KeepsOutputs).result["steps"]


@pytest.mark.slow
def test_a_hook_that_lacks_values_from_before_does_not_end_the_job():
    first, second = succeed(stop_before_the_epochs_hooks, bare_ranks(2))
    assert first.value == second.value == (12, 2)
    assert first.output.count("LightningModule.on_train_epoch_end raised ValueError") == 1
