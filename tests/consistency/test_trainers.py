"""Real Trainers whose ranks disagree, and others that only look as if they did."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler, random_split

import lightning_distinit as distinit
from tests.consistency.cases import Model, assert_silent, assert_warned_once, data, outcomes, rank, trainer
from tests.support.internals import collectives_so_far
from tests.support.requirements import needs_fully_shard_on_cpu
from tests.support.scripts import python


class Logging(Model):
    def __init__(self, names, **how):
        super().__init__()
        self.names, self.how = names, {"sync_dist": True, "batch_size": 2, **how}

    def log_all(self):
        for name in self.names:
            self.log(name, 10.0 + 80 * rank(), **self.how)

    def validation_step(self, batch):
        self.log_all()

    test_step = validation_step


class Meddling(Model):
    """Rank 1 changes a weight after a step."""

    after = 1

    def on_train_batch_end(self, *_):
        if rank() == 1 and self.global_step == self.after:
            self.last.weight.data += 0.1


def saved(name="saved.ckpt"):
    first = trainer()
    first.fit(Model(), data())
    first.save_checkpoint(name)
    return name


def learning_rates():
    for _ in range(2):
        trainer(callbacks=[ModelCheckpoint()]).fit(Model(lr=0.1 * (1 + rank())), data())


def hyperparameters():
    trainer().fit(Model(loss={"smoothing": 0.1 * rank()}), data())


def schedulers():
    class Decaying(Model):
        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 1 + rank()

    trainer().fit(Decaying(), data())


def unseeded_split():
    train, validation = random_split(range(20), [12, 8])
    trainer().fit(Logging(["a"]), DataLoader(train, 2), DataLoader(validation, 2))


def lengths():
    trainer().fit(Model(), data(7 + rank(), drop_last=True))


def sampler_seeds():
    seed_everything(rank(), verbose=False)
    trainer().fit(Model(), data(shuffle=True))


def metric_names():
    trainer().fit(Logging([["cats", "dogs"][rank()]]), data(), data())


def metric_order_in_a_test():
    trainer().test(Logging(["a", "b"] if rank() else ["b", "a"]), data(), verbose=False)


def metrics_of_steps():
    class InSteps(Logging):
        def training_step(self, batch):
            self.log_all()
            return self(batch)

    trainer().fit(InSteps([f"loss{rank()}"]), data())


def metrics_of_hooks():
    class InHook(Logging):
        def validation_step(self, batch):
            pass

        def on_validation_epoch_end(self):
            self.log_all()

    trainer().validate(InHook([f"score{rank()}"]), data(), verbose=False)


def checkpoints_metric():
    saver = ModelCheckpoint(filename="{score}", monitor="score")
    trainer(callbacks=[saver], max_epochs=2).fit(Logging(["score"], sync_dist=False), data(), data())


def early_stoppings_metric():
    trainer(callbacks=[EarlyStopping("score")]).fit(Logging(["score"], sync_dist=False), data(), data())


def filled_folders():
    Path(folder := f"runs/12-00-0{rank()}").mkdir(parents=True)
    Path(folder, "config.yaml").touch()
    trainer(default_root_dir=folder).fit(Model(), data())


def early_drift():
    trainer().fit(Meddling(), data())


def drift_with_accumulation():
    trainer(accumulate_grad_batches=2).fit(Meddling(), data(16))


def drift_with_manual_steps():
    class Manual(Meddling):
        def training_step(self, batch):
            self.manual_backward(self(batch))
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    trainer().fit(model, data())


def unfrozen_after_wrapping():
    class Thawing(Model):
        def on_train_start(self):
            self.norm.requires_grad_(True)

    torch.manual_seed(0)
    model = Thawing()
    model.norm.requires_grad_(False)
    trainer().fit(model, data(shuffle=True))


def drift_before_a_checkpoint():
    model = Meddling()
    model.after = 3
    trainer(callbacks=[ModelCheckpoint()], max_epochs=2).fit(model, data())


def under_pytorch_lightning():
    import pytorch_lightning

    from lightning_distinit.pytorch_lightning import AffinityDDPStrategy

    class Standalone(pytorch_lightning.LightningModule):
        def test_step(self, batch):
            self.log(["cats", "dogs"][rank()], 1.0, sync_dist=True, batch_size=2)

    strategy = AffinityDDPStrategy(failure_guard=False)
    pytorch_lightning.Trainer(accelerator="cpu", strategy=strategy, logger=False).test(Standalone(), data())


WARNINGS = {
    learning_rates: "optimizer's lr is 0.1 for rank 0; 0.2 for rank 1",
    hyperparameters: "hparams.loss.smoothing is 0 for rank 0; 0.1 for rank 1",
    schedulers: "optimizer's lr is 0.1 for rank 0; 0.05 for rank 1",
    unseeded_split: "the training data holds other samples on rank 1 than on rank 0",
    lengths: "The length of the training data differs between the ranks: 7 for rank 0; 8 for rank 1",
    sampler_seeds: "shuffle the training data with different seeds: 0 for rank 0; 1 for rank 1",
    metric_names: "'cats' for rank 0; 'dogs' for rank 1",
    metric_order_in_a_test: "'b', 'a' for rank 0; 'a', 'b' for rank 1",
    metrics_of_steps: "'loss0' for rank 0; 'loss1' for rank 1",
    metrics_of_hooks: "'score0' for rank 0; 'score1' for rank 1",
    checkpoints_metric: "ModelCheckpoint monitors 'score', which differs between the ranks: 10 for rank 0;",
    early_stoppings_metric: "EarlyStopping monitors 'score'",
    filled_folders: "runs/12-00-01 for rank 1",
    early_drift: "last.weight has other values on rank 1 than on rank 0",
    drift_with_accumulation: "last.weight has other values",
    drift_with_manual_steps: "last.weight has other values",
    unfrozen_after_wrapping: "drifted apart: norm.",
    drift_before_a_checkpoint: "has other values on rank 1 than on rank 0",
    under_pytorch_lightning: "'cats' for rank 0; 'dogs' for rank 1",
}


class Untrainable(Model):
    def training_step(self, batch):
        raise AssertionError("A step was taken.")


def start_steps():
    path = saved()
    trainer(max_epochs=2).fit(Untrainable(), data(), ckpt_path=None if rank() else path)


def other_checkpoints():
    paths = saved("a.ckpt"), saved("b.ckpt")
    trainer(max_epochs=2).fit(Untrainable(), data(), ckpt_path=paths[rank()])


def strict_at_the_start():
    trainer({"consistency_checks": "error"}).fit(Untrainable(width=3 + rank()), data())


def strict_about_data():
    trainer({"consistency_checks": "error"}).fit(Untrainable(), data(7 + rank()))


def strict_in_training():
    trainer({"consistency_checks": "error"}, max_epochs=2).fit(Meddling(), data())


ERRORS = {
    start_steps: "step 2 (epoch 1) of saved.ckpt for rank 0; step 0 (epoch 0) with no checkpoint for rank 1",
    other_checkpoints: "step 2 (epoch 1) of b.ckpt with the weights",
    strict_at_the_start: "hparams.width is 3 for rank 0; 4 for rank 1",
    strict_about_data: "7 for rank 0; 8 for rank 1",
    strict_in_training: "The job stops because consistency_checks='error'.",
}


def turned_off():
    trainer({"consistency_checks": False}).fit(Meddling(lr=0.1 * (1 + rank())), data(7 + rank()))


def copies_of_a_checkpoint():
    shutil.copy(saved(), path := f"copy{rank()}.ckpt")
    trainer(max_epochs=2).fit(Model(), data(), ckpt_path=path)


def own_data_and_settings():
    model = Model(
        seed=rank(), shard=rank(), cache=f"/scratch/{rank()}", index=rank(), loss=torch.nn.MSELoss()
    )
    part, _ = random_split(range(20), [4 + rank(), 16 - rank()])
    trainer(use_distributed_sampler=False).fit(model, DataLoader(part, 2, drop_last=True))


def own_buffers_and_parameters():
    class Experts(Model):
        _ddp_params_and_buffers_to_ignore = ("first.weight", "first.bias")

        def on_train_batch_end(self, *_):
            self.queue += rank()

    model = Experts()
    model.queue = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    trainer({"broadcast_buffers": False}, callbacks=[ModelCheckpoint()]).fit(model, data())
    return model.first.weight.tolist(), model.queue.tolist(), model.norm.running_mean.tolist()


def local_sgd_by_a_hook():
    class Hooked(Model):
        def on_fit_start(self):
            group, _ = dist.new_subgroups(1)
            self.trainer.model.register_comm_hook(PostLocalSGDState(None, group, 0), post_localSGD_hook)

    trainer(callbacks=[ModelCheckpoint()]).fit(model := Hooked(), data())
    return (model.last.weight.tolist(),)


def local_sgd_by_hand():
    class Manual(Model):
        def training_step(self, batch):
            with self.trainer.model.no_sync():
                self.manual_backward(self(batch))
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    trainer(callbacks=[ModelCheckpoint()]).fit(model, data())
    return (model.last.weight.tolist(),)


def own_metrics():
    class Own(Logging):
        def validation_step(self, batch):
            self.log(f"own{rank()}", 1.0, batch_size=2)
            self.log_all()
            if rank() == 0:
                self.log("alone", 1.0, sync_dist=True, rank_zero_only=True, batch_size=2)

    fitter = trainer(callbacks=[EarlyStopping("a")], use_distributed_sampler=False, enable_progress_bar=True)
    fitter.fit(Own(["a"], prog_bar=True), data(), data(4 + 4 * rank()))


def monitors_that_ignore_the_logged_value():
    class Averaging(ModelCheckpoint):
        def _monitor_candidates(self, trainer):
            logged = super()._monitor_candidates(trainer)
            return logged | {"score": trainer.strategy.reduce(logged["score"])}

    savers = [Averaging(monitor="score"), ModelCheckpoint(monitor="score", save_top_k=0, save_last=True)]
    trainer(callbacks=savers, max_epochs=2).fit(Logging(["score"], sync_dist=False), data(), data())


def unused_folders():
    folder = f"runs/12-00-0{rank()}"
    trainer(default_root_dir=folder, logger=CSVLogger(folder), callbacks=[ModelCheckpoint()]).fit(
        Model(), data()
    )
    assert [one.name for one in Path("runs").iterdir()] == ["12-00-00"]


def another_jobs_version():
    """Rank 1 has looked for the next free version after rank 0 took its own."""
    for version in (5, 6):
        Path(f"logs/version_{version}").mkdir(parents=True, exist_ok=True)
        Path(f"logs/version_{version}/hparams.yaml").touch()
    trainer(logger=CSVLogger(".", "logs", version=5 + rank())).fit(Model(), data())


def work_on_rank_0_alone():
    class Alone(Callback):
        def on_train_batch_end(self, outer, model, *_):
            if rank() == 0:
                model.last.weight.data += 1  # As for a moving average.
                outer.strategy.save_checkpoint({"state_dict": model.state_dict()}, "alone.ckpt")
                model.last.weight.data -= 1
                inner = Trainer(accelerator="cpu", devices=1, logger=False, plugins=[LightningEnvironment()])
                inner.validate(Logging(["a"], sync_dist=False), data(), verbose=False)

    trainer(callbacks=[Alone(), ModelCheckpoint()], max_epochs=2).fit(Model(), data())


def a_check_that_fails():
    class Refusing(Model):
        def named_parameters(self, *args, **kwargs):
            if self.global_step and rank() == 1:
                raise NotImplementedError
            return super().named_parameters(*args, **kwargs)

    trainer({"exact_resume": False, "consistency_checks": "error"}).fit(Refusing(), data())


def pickled_in_a_run():
    class Pickling(Callback):
        def on_train_epoch_end(self, fitter, _):
            assert copy.deepcopy(fitter.strategy).root_device == fitter.strategy.root_device

    trainer(callbacks=[Pickling()]).fit(Model(), data())


def collectives_with_and_without():
    counts = []
    for is_on in (False, False, True):  # The first makes the group.
        before = collectives_so_far()
        callbacks = [ModelCheckpoint(f"run{len(counts)}", monitor="a"), EarlyStopping("a")]
        trainer({"consistency_checks": is_on}, callbacks=callbacks).fit(Logging(["a"]), data(), data())
        counts.append(collectives_so_far() - before)
    assert counts[1] == counts[2] > 10


SILENT = [
    turned_off,
    copies_of_a_checkpoint,
    own_data_and_settings,
    own_buffers_and_parameters,
    local_sgd_by_a_hook,
    local_sgd_by_hand,
    own_metrics,
    monitors_that_ignore_the_logged_value,
    unused_folders,
    another_jobs_version,
    work_on_rank_0_alone,
    a_check_that_fails,
    pickled_in_a_run,
    collectives_with_and_without,
]


def test_ranks_that_disagree_are_told_once():
    told = outcomes([*WARNINGS, *ERRORS])
    for case, expected in WARNINGS.items():
        print(case.__name__)
        assert_warned_once(told[case], expected)
    for case, expected in ERRORS.items():
        first, second = told[case]
        assert first.error == second.error, case
        assert expected in first.error
        assert first.warnings == second.warnings == []


def test_ranks_that_may_differ_are_told_nothing():
    for case, (first, second) in outcomes(SILENT).items():
        print(case.__name__)
        assert_silent([first, second])
        assert all(one != other for one, other in zip(first.value or (), second.value or (), strict=True))


class Writing(Model):
    def on_train_start(self):
        Path(self.logger.log_dir).mkdir(parents=True, exist_ok=True)
        Path(self.logger.log_dir, "own.txt").touch()


def loggers_version():
    trainer(logger=CSVLogger("logs", version=f"12-00-0{rank()}")).fit(Writing(), data())


def loggers_name():
    trainer(logger=CSVLogger("logs", f"12-00-0{rank()}")).fit(Writing(), data())


def folders_of_a_test():
    Path(folder := f"runs/12-00-0{rank()}").mkdir(parents=True)
    Path(folder, "config.yaml").touch()
    trainer(default_root_dir=folder).test(Logging(["a"]), data(), verbose=False)


def checkpoints_of_a_test():
    paths = saved("a.ckpt"), saved("b.ckpt")
    trainer().test(Logging(["a"]), data(), ckpt_path=paths[rank()], verbose=False)


def late_drift(**limits):
    model = Meddling()
    model.after = 3
    trainer(**(limits or {"max_epochs": 3})).fit(model, data())


def late_drift_with_max_steps():
    late_drift(max_epochs=-1, max_steps=5)


def unseeded_sampler():
    trainer().fit(Model(), data(20, sampler=SubsetRandomSampler(range(20))))


def drawn_with_replacement():
    trainer().fit(Model(), data(20, sampler=WeightedRandomSampler([1.0] * 20, 20)))


def copies_in_a_test():
    shutil.copy(saved(), path := f"copy{rank()}.ckpt")
    trainer().test(Logging(["a"]), data(), ckpt_path=path, verbose=False)


@pytest.mark.slow
def test_loggers_evaluations_samplers_and_the_end_of_a_fit():
    warnings = {
        loggers_version: "the log_dir of CSVLogger is logs/lightning_logs/12-00-00 for rank 0",
        loggers_name: "logs/12-00-01 for rank 1",
        folders_of_a_test: "runs/12-00-01 for rank 1",
        checkpoints_of_a_test: "evaluate different checkpoints: a.ckpt for rank 0; b.ckpt for rank 1",
        late_drift: "has other values on rank 1",
        late_drift_with_max_steps: "has other values on rank 1",
        unseeded_sampler: "its sampler has drawn another order on rank 1",
    }
    told = outcomes([*warnings, drawn_with_replacement, copies_in_a_test])
    for case, expected in warnings.items():
        print(case.__name__)
        assert_warned_once(told[case], expected)
    assert_silent(told[drawn_with_replacement])
    assert_silent(told[copies_in_a_test])


def one_of_three():
    trainer().fit(Meddling(), data(12))


def fully_sharded():
    from torch.distributed.fsdp import fully_shard

    class Sharded(Model):
        def configure_model(self):
            fully_shard(self.last, mesh=self.device_mesh["data_parallel"])

    strategy = distinit.AffinityModelParallelStrategy(3, 1, failure_guard=False, consistency_checks="error")
    arguments = {"accelerator": "cpu", "strategy": strategy, "logger": False, "max_epochs": 1}
    Trainer(**arguments).fit(Sharded(), data(12))


@pytest.mark.slow
@needs_fully_shard_on_cpu
def test_three_ranks():
    told = outcomes([one_of_three, fully_sharded], ranks=3)
    assert_warned_once(told[one_of_three], "last.weight has other values on rank 1 than on ranks 0,2")
    assert_silent(told[fully_sharded])


def log_an_extra_metric(shared, checks):
    fitter = trainer({"failure_guard": True, "consistency_checks": checks}, num_sanity_val_steps=1)
    fitter.fit(Logging(shared + ["extra"] * rank()), data(), data())


@pytest.mark.slow
def test_a_job_that_is_about_to_hang_says_why(start):
    job = start(command=python(log_an_extra_metric, ["a"], True))
    job.wait_for_output("after 'a', nothing for rank 0; 'extra' for rank 1")


@pytest.mark.slow
def test_a_job_that_is_about_to_hang_ends_when_findings_are_errors(start):
    job = start(command=python(log_an_extra_metric, [], "error"))
    assert job.finish() == [1, 1], job.output
    assert "LaunchError: The ranks log different metrics" in job.output
