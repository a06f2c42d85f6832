"""The class trees, the registries, and strategies of the user's own."""

import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

import lightning_distinit
from lightning_distinit import AffinityMixin, SlurmAutoEnv, fabric
from tests.support.actions import ask_to_stop
from tests.support.forked import slurm_ranks, succeed, values
from tests.support.model import Witness, loader
from tests.support.processes import free_port, run
from tests.support.requirements import needs_fully_shard_on_cpu
from tests.support.scripts import python

TREES = {
    "lightning_distinit": ("lightning.pytorch", "Trainer"),
    "lightning_distinit.fabric": ("lightning.fabric", "Fabric"),
    "lightning_distinit.pytorch_lightning": ("pytorch_lightning", "Trainer"),
}
NAMES = {
    "affinity_ddp": "AffinityDDPStrategy",
    "affinity_fsdp": "AffinityFSDPStrategy",
    "affinity_model_parallel": "AffinityModelParallelStrategy",
}


def try_every_pair():
    for right, (package, name) in TREES.items():
        make, ours = getattr(import_module(package), name), import_module(right)
        for alias, kind in list(NAMES.items())[: 2 if name == "Fabric" else 3]:
            assert type(make(accelerator="cpu", strategy=alias).strategy) is getattr(ours, kind)
        for wrong in map(import_module, TREES.keys() - {right}):
            with pytest.raises(ValueError, match=re.escape(f"`from {right} import AffinityFSDPStrategy`")):
                make(accelerator="cpu", strategy=wrong.AffinityFSDPStrategy())
            if wrong.SlurmAutoEnv is not ours.SlurmAutoEnv:
                with pytest.raises(ValueError, match=re.escape(f"`from {right} import SlurmAutoEnv`")):
                    make(accelerator="cpu", plugins=[wrong.SlurmAutoEnv()])
        assert "AffinityDDPStrategy object" in repr(ours.AffinityDDPStrategy())


def test_each_tree_has_the_names_and_sends_the_wrong_class_to_the_right_import():
    succeed(try_every_pair, [{}])


@pytest.mark.slow
def test_importing_the_package_after_lightning_is_enough_for_the_names():
    finished = run([sys.executable, Path(__file__).with_name("import_order.py")])
    assert finished.status == 0, finished.output


@pytest.mark.parametrize(
    ("bases", "message"),
    [
        ((DDPStrategy, AffinityMixin), "must come first"),
        ((AffinityMixin, SingleDeviceStrategy), "a strategy for several ranks"),
        ((AffinityMixin,), "must derive from a strategy"),
        ((fabric.AffinityMixin, DDPStrategy), "from lightning_distinit import AffinityMixin"),
    ],
)
def test_a_mixin_that_would_do_nothing_is_refused(bases, message):
    with pytest.raises(TypeError, match=message):
        type("Mine", bases, {})


def test_the_mixin_goes_before_deepspeeds_hooks():
    class Mine(AffinityMixin, DeepSpeedStrategy):
        pass

    assert Mine.setup_environment is lightning_distinit.AffinityDDPStrategy.setup_environment


def test_fabric_refuses_the_option_that_needs_a_trainer():
    with pytest.raises(ValueError, match="needs a Trainer"):
        fabric.AffinityDDPStrategy(preemption_checkpoint="a.ckpt")


class Users(DDPStrategy):
    def __init__(self, colour):
        super().__init__()
        self.calls = [colour]

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}

    def on_train_start(self):
        self.calls.append("start")

    def on_train_batch_start(self, batch, index):
        self.calls.append("batch")

    def on_validation_start(self):
        self.calls.append("validation")


class Mine(AffinityMixin, Users):
    pass


def fit_with_mine():
    strategy, model = Mine("red", affinity=None), Witness()
    arguments = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    Trainer(accelerator="cpu", strategy=strategy, plugins=[SlurmAutoEnv()], **arguments).fit(
        model, loader(), loader()
    )
    return set(strategy.calls), len(model.seen), model.record["group"][1]


def test_the_users_own_arguments_hooks_and_split_of_the_data_stay():
    assert values(fit_with_mine, slurm_ranks(2)) == [({"red", "start", "batch", "validation"}, 24, 2)] * 2


def spawned(fabric):
    fabric.save("state.ckpt", {"ranks": lightning_distinit.all_gather(fabric.global_rank)})
    return torch.load("state.ckpt")


def spawn_with_fabric():
    strategy = fabric.AffinityDDPStrategy(start_method="fork")
    return Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(spawned)


def test_fabric_forks_its_ranks_and_saves():
    assert values(spawn_with_fabric, [{}]) == [{"ranks": [0, 1]}]


def sum_with_fabric():
    total = Fabric(strategy=fabric.AffinityDDPStrategy()).all_reduce(1, reduce_op="sum").item()
    print(f"sum {total}, threads fit: {torch.get_num_threads() <= len(os.sched_getaffinity(0))}")


@pytest.mark.slow
def test_fabrics_own_command():
    command = [sys.executable, "-m", "lightning.fabric.cli", "--accelerator=cpu", "--devices=2"]
    finished = run([*command, f"--main-port={free_port()}", *python(sum_with_fabric)[1:]])
    assert (finished.status, finished.output.count("sum 2, threads fit: True")) == (0, 2), finished.output


class Sharded(Witness):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        self.layer = fully_shard(torch.nn.Linear(1, 2), mesh=self.device_mesh["data_parallel"])

    def on_train_end(self):
        self.record = self.layer.weight.full_tensor().tolist()


class Preempt(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank == 1:
            ask_to_stop()


def fit_sharded(callbacks=(), **arguments):
    torch.manual_seed(0)
    strategy = lightning_distinit.AffinityModelParallelStrategy(2, 1, preemption_checkpoint="stop")
    quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, callbacks=list(callbacks), **quiet)
    model = Sharded()
    with suppress(SystemExit):
        trainer.fit(model, loader(shuffle=True), **arguments)
    return model.seen, model.record


def stop_and_resume_shards():
    whole, (before, _), (after, weights) = (
        fit_sharded(),
        fit_sharded([Preempt()]),
        fit_sharded(ckpt_path="stop"),
    )
    assert before and after and (before + after, weights) == whole
    return len(list(Path("stop").glob("*.distcp")))


@needs_fully_shard_on_cpu
def test_a_preempted_sharded_job_loses_no_step():
    assert values(stop_and_resume_shards, slurm_ranks(2, SLURM_NTASKS_PER_NODE=2)) == [2, 2]


class FailOnRank1(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank == 1:
            raise ValueError("the user's own bug")


def fail_with_shards():
    strategy = lightning_distinit.AffinityModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
    callbacks = [FailOnRank1(), OnExceptionCheckpoint(".")]
    trainer = Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, callbacks=callbacks, logger=False)
    trainer.fit(Sharded(), loader())


@pytest.mark.slow
@needs_fully_shard_on_cpu
def test_one_ranks_exception_is_shown_although_a_callback_would_save_shards(start):
    job = start(command=python(fail_with_shards), env={"SLURM_NTASKS_PER_NODE": 2})
    assert job.finish() == [1, 1], job.output
    assert (
        job.output.count("ending the job: rank 1 on")
        == job.output.count("raised ValueError: the user's")
        == 2
    )
    assert "on_exception.ckpt is not saved, as it needs the shards" in job.output


def save_shards_with_fabric():
    from torch.distributed.fsdp import fully_shard

    strategy = fabric.AffinityModelParallelStrategy(
        lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1
    )
    ours = Fabric(accelerator="cpu", strategy=strategy, plugins=[SlurmAutoEnv()])
    ours.launch()
    ours.save("shards", {"model": ours.setup(torch.nn.Linear(2, 2))})
    return len(list(Path("shards").glob("*.distcp")))


def test_fabric_saves_a_sharded_model():
    assert values(save_shards_with_fabric, slurm_ranks(2)) == [2, 2]


def stop_with_pytorch_lightning():
    import pytorch_lightning as pl
    from pytorch_lightning.demos.boring_classes import BoringModel

    from lightning_distinit.pytorch_lightning import AffinityDDPStrategy

    class Model(BoringModel):
        def on_train_batch_start(self, *_):
            Preempt().on_train_batch_start(self.trainer)

    strategy = AffinityDDPStrategy(preemption_checkpoint="stop.ckpt")
    with pytest.raises(pl.utilities.exceptions.SIGTERMException) as stop:
        pl.Trainer(accelerator="cpu", strategy=strategy, logger=False, enable_checkpointing=False).fit(
            Model()
        )
    return stop.value.code, torch.load("stop.ckpt")["global_step"]


def test_pytorch_lightning_is_preempted_with_its_own_exception():
    assert values(stop_with_pytorch_lightning, slurm_ranks(2)) == [(143, 3)] * 2
