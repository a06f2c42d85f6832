"""What real projects have beside a plain model. Each job resumes from every checkpoint that it has saved."""

import logging
import threading
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricTracker, MinMaxMetric, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.wrappers import Running

from tests.support.actions import ask_to_stop
from tests.support.forked import bare_ranks, values
from tests.support.model import make_trainer

pytestmark = pytest.mark.slow


class Plain(LightningModule):
    """Two epochs of four steps, with a checkpoint after every second step and after each epoch."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def train_dataloader(self):
        return DataLoader(torch.linspace(0, 1, 8 * self.trainer.world_size).unsqueeze(1), 2, shuffle=True)

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.note(loss.detach())
        return loss

    def note(self, loss):
        self.log("loss", loss, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@dataclass
class Ending:
    weights: list
    metrics: dict
    warnings: str


def fit(kind, folder, path=None, callbacks=(), **arguments):
    seed_everything(0, verbose=False)
    logging.getLogger("lightning_distinit").addHandler(log := BufferingHandler(1000))
    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    arguments.setdefault("max_epochs", 2)
    trainer = make_trainer(callbacks=[*callbacks, *savers], enable_checkpointing=True, **arguments)
    trainer.fit(model := kind(), ckpt_path=path)
    return Ending(
        [one.tolist() for one in model.state_dict().values()],
        {name: float(value) for name, value in trainer.callback_metrics.items()},
        "".join(one.getMessage() for one in log.buffer if "Training goes on" in one.getMessage()),
    )


def resume_from_each(kind, arguments):
    """The uninterrupted job's ending, and the resumed jobs' by the name of their checkpoint."""
    whole, paths = fit(kind, "whole", **arguments), sorted(Path("whole").iterdir())
    return whole, {path.stem: fit(kind, path.stem, path, **arguments) for path in paths}


def endings(kind, ranks=1, **arguments):
    return values(resume_from_each, bare_ranks(ranks), kind, arguments)[0]


class Tagged(torch.Tensor):
    """Like the tensors of torchvision and MONAI."""

    def __deepcopy__(self, memo):
        return self.clone()


class Sums(Callback):
    def __init__(self):
        self.total = SumMetric()

    def on_train_batch_end(self, trainer, model, outputs, *_):
        model.log("total", self.total(outputs["loss"]) + self.total.compute())


class ManyMetrics(Plain):
    def __init__(self):
        super().__init__()
        self.recent, self.extremes = Running(SumMetric(), 3), MinMaxMetric(MeanMetric())
        self.by_name = {"sum": SumMetric()}

    def configure_callbacks(self):
        return Sums()

    def note(self, loss):
        for metric in (self.recent, self.extremes, self.by_name["sum"]):
            metric.update(loss)
        self.log_dict({"recent": self.recent.compute(), "sum": self.by_name["sum"].compute()})
        self.log_dict(self.extremes.compute())
        self.log("builtin", loss, on_epoch=True, reduce_fx=sum)
        self.log(np.str_("class"), loss.as_subclass(Tagged), on_epoch=True)
        self.trainer.callback_metrics["numpy"] = np.float32(loss.item())
        self.trainer.logged_metrics["unpicklable"] = threading.Lock()


class OddStream:
    def __iter__(self):
        for _ in range(4):
            batch = torch.rand(2, 1)
            yield torch.masked.masked_tensor(batch, batch > 0), batch.to_sparse(), batch


class OddBatches(Plain):
    def train_dataloader(self):
        return OddStream()

    def on_before_batch_transfer(self, batch, _):
        return batch[-1]


class Averaged(Plain):
    def configure_callbacks(self):
        return StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=5)


class TakesPairs(Plain):
    def train_dataloader(self):
        return DataLoader(super().train_dataloader().dataset, 1, shuffle=True)

    def training_step(self, dataloader_iter):
        (first, index, _), (second, _, _) = next(dataloader_iter), next(dataloader_iter)
        return self.net(first + second + index / 10 + dataloader_iter.done).square().mean()


@pytest.mark.parametrize("kind", [ManyMetrics, OddBatches, Averaged, TakesPairs])
def test_it_ends_as_if_it_had_never_stopped(kind):
    whole, resumed = endings(kind)
    assert len(resumed) == 6
    assert resumed == dict.fromkeys(resumed, whole)


class LostMetrics(Plain):
    """Only rank 0's area is too large to save, and an empty one raises when it is computed."""

    def __init__(self):
        super().__init__()
        self.area, self.tracker = BinaryAUROC(), MetricTracker(SumMetric(), maximize=True)

    def note(self, loss):
        self.area.update(torch.rand(size := 2 if self.global_rank else 50_000), torch.arange(size) % 2)
        self.log("area", self.area, on_step=False, on_epoch=True)
        self.tracker.increment()
        self.tracker.update(loss)


def test_a_metric_that_is_lost_gets_a_warning():
    whole, resumed = endings(LostMetrics, ranks=2)
    assert all(one.weights == whole.weights and "tracker" in one.warnings for one in resumed.values())
    assert "the state of area, " in resumed["step=4"].warnings


class Reports(Plain):
    def note(self, loss):
        self.last_loss = loss

    def on_train_end(self):
        print(self.last_loss)


def test_a_finished_job_can_run_again_although_its_last_hook_lacks_values():
    whole, resumed = endings(Reports)
    assert resumed["epoch=1"].weights == whole.weights
    assert "on_train_end raised AttributeError" in resumed["epoch=1"].warnings


class BeginsEpochs(Plain):
    def on_train_epoch_start(self):
        self.losses = []

    def note(self, loss):
        self.losses.append(loss)


class OutOfTime(BeginsEpochs):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step == 3


def go_on_with_more_time():
    fit(OutOfTime, "cut")
    return fit(BeginsEpochs, "whole"), fit(BeginsEpochs, "cut", "cut/epoch=0.ckpt")


def test_an_epoch_that_was_cut_short_begins_again():
    ((whole, resumed),) = values(go_on_with_more_time, bare_ranks(1))
    assert resumed == whole


class AccumulatesManually(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch))
        if index != 3:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_gradients_that_were_accumulated_manually_get_a_warning():
    whole, resumed = endings(AccumulatesManually)
    assert resumed["step=2"] == whole
    assert "between two optimizer steps" in resumed["epoch=0"].warnings


class StepsInPairs(AccumulatesManually):
    def training_step(self, batch, index):
        self.manual_backward(Plain.training_step(self, batch))
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class StopsInAPair(StepsInPairs):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            ask_to_stop()


def stop_in_a_pair():
    with pytest.raises(SIGTERMException):
        fit(StopsInAPair, "cut", strategy={"preemption_checkpoint": "stop.ckpt"})
    return fit(StepsInPairs, "whole"), fit(StepsInPairs, "cut", "stop.ckpt")


def test_a_stop_waits_for_the_step_of_manual_optimization():
    for whole, resumed in values(stop_in_a_pair, bare_ranks(2)):
        assert resumed == whole


def keep_the_last_and_the_best(folder, path=None, **arguments):
    saver = ModelCheckpoint(folder, "top{step}", "loss_epoch", save_last=True, save_top_k=2)
    ending = fit(Plain, folder, path, [saver], **arguments)
    return ending, sorted(one.name for one in Path(folder).glob("[tl]*")), Path(saver.best_model_path).name


def train_on_from_last():
    keep_the_last_and_the_best("cut", max_epochs=2)
    return [keep_the_last_and_the_best(*one, max_epochs=5) for one in (["whole"], ["cut", "last"])]


def test_more_epochs_from_the_last_checkpoint_leave_the_same_files():
    ((whole, resumed),) = values(train_on_from_last, bare_ranks(1))
    assert len(whole[1]) == 3
    assert resumed == whole


class FindsRate(Plain):
    def configure_callbacks(self):
        return LearningRateFinder(num_training_steps=2, update_attr=False)


def resume_with_a_finder():
    fit(Plain, "first")
    return fit(FindsRate, "second", "first/epoch=0.ckpt"), sorted(
        one.stem for one in Path("second").iterdir()
    )


def test_a_finder_that_makes_lightning_begin_again_gets_a_warning():
    ((resumed, saved),) = values(resume_with_a_finder, bare_ranks(1))
    assert "begins at step 0" in resumed.warnings
    assert saved == ["epoch=0", "epoch=1", "step=2", "step=4", "step=6", "step=8"]


class Unfreezes(Plain):
    def setup(self, stage):
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, *_):
        if self.global_step == 1:
            self.net[0].requires_grad_(True)


def test_a_parameter_that_is_frozen_again_gets_a_warning():
    resumed = endings(Unfreezes)[1]
    assert "other parameters are frozen" in resumed["step=2"].warnings


class Pruned(Plain):
    def configure_callbacks(self):
        return ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.25)


@pytest.mark.parametrize(("kind", "precision"), [(Pruned, "32-true"), (Plain, "64-true")])
def test_weights_that_change_on_their_way_get_a_warning(kind, precision):
    whole, resumed = endings(kind, precision=precision)
    assert resumed["step=6"].weights != whole.weights
    assert "the weights that were loaded are not" in resumed["step=6"].warnings


class MonitorsItsMean(Plain):
    def setup(self, stage):
        self.losses = []

    def note(self, loss):
        self.losses.append(loss)

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())

    def validation_step(self, batch):
        """ModelCheckpoint insists on its monitor once there has been a validation."""

    def val_dataloader(self):
        return self.train_dataloader()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "mean"}}


def resume_without_the_monitored_metric():
    fit(MonitorsItsMean, "first")
    best = ModelCheckpoint("best", monitor="mean")
    return fit(MonitorsItsMean, "second", "first/step=4.ckpt", [best], limit_val_batches=1)


def test_a_monitored_metric_that_is_missing_does_not_end_the_job():
    (resumed,) = values(resume_without_the_monitored_metric, bare_ranks(1))
    assert "ModelCheckpoint raised" in resumed.warnings and "A scheduler's step raised" in resumed.warnings
    assert "mean" in resumed.metrics
