"""A sharded checkpoint is whole under its own name, or not there."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

import lightning_distinit as distinit
from lightning_distinit import fabric as for_fabric
from tests.support.actions import kill
from tests.support.forked import slurm_ranks, succeed
from tests.support.requirements import needs_fully_shard_on_cpu
from tests.support.scripts import python

pytestmark = [pytest.mark.slow, needs_fully_shard_on_cpu]
MESH = {"data_parallel_size": 2, "tensor_parallel_size": 1}


def shard(layer, mesh=None):
    if mesh:
        return fully_shard(layer, mesh=mesh["data_parallel"])
    return FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)


def fill(module, value):
    for parameter in module.parameters():
        parameter.data.fill_(value)


class Sharded(LightningModule):
    extra = None

    def configure_model(self):
        self.layer = shard(torch.nn.Linear(4, 4), self.device_mesh)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra


def saver(kind):
    """A function that saves a model whose weights all have one value, and an object beside it."""
    if kind.startswith("fabric"):
        if kind == "fabric_fsdp":
            strategy = for_fabric.AffinityFSDPStrategy()
        else:
            strategy = for_fabric.AffinityModelParallelStrategy(
                shard, **MESH, save_distributed_checkpoint=kind != "fabric_one_file"
            )
        fabric = Fabric(accelerator="cpu", strategy=strategy)
        fabric.launch()
        layer = torch.nn.Linear(4, 4)
        model = fabric.setup_module(shard(layer) if kind == "fabric_fsdp" else layer)

        def save(path, value, extra=None):
            fill(model, value)
            fabric.save(path, {"model": model, "extra": extra or value})

        return save
    if kind == "fsdp":
        strategy = distinit.AffinityFSDPStrategy(state_dict_type="sharded")
    else:
        strategy = distinit.AffinityModelParallelStrategy(**MESH)
    trainer = Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model := Sharded(), DataLoader(torch.ones(2, 4)))

    def save(path, value, extra=None):
        fill(model, value)
        model.extra = extra or value
        trainer.save_checkpoint(path)

    return save


def values_in(path):
    """Every number in a checkpoint's weights, and its extra object."""
    if path.is_dir():
        dcp_to_torch_save(path, joined := path.with_name("joined"))
        state = torch.load(joined) | torch.load(path / "meta.pt")
        joined.unlink()
    else:
        state = torch.load(path)
    weights = state.get("model") or state["state_dict"]
    return {state["extra"], *(value for weight in weights.values() for value in weight.flatten().tolist())}


class Fatal:
    """Lightning pickles it after the shards have been written."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()


def die_in_the_third_save(kind, path):
    save = saver(kind)
    save(path, 1)
    save(path, 2)
    save(path, 3, Fatal(kill))


@pytest.mark.parametrize("kind", ["fsdp", "model_parallel", "fabric_fsdp", "fabric_mesh", "fabric_one_file"])
def test_a_kill_in_mid_write_leaves_the_previous_checkpoint(start, tmp_path, kind):
    path = tmp_path / "run/last.ckpt"
    job = start(command=python(die_in_the_third_save, kind, path))
    assert job.finish() == [-9, 1], job.output
    assert values_in(path) == {2}
    assert sorted(entry.suffix for entry in path.parent.iterdir()) == [".ckpt", ".partial"]


def save_over_what_is_there(folder, can_exchange):
    from lightning_distinit.integrations import sharded_checkpoints

    if not can_exchange:  # As on NFS.
        sharded_checkpoints._exchange = lambda first, second: False
    save = saver("fabric_mesh")
    for name in ("was_a_file", "linked", "with_notes", "shared"):
        save(folder / name, 1)
    if distinit.is_main():
        litter = sharded_checkpoints.partial_path(folder / "with_notes")
        shutil.copytree(folder / "with_notes", litter)
        for path in (litter, *litter.iterdir()):
            os.utime(path, (0, 0))
    distinit.barrier()
    for name in ("was_a_file", "linked", "with_notes", "shared"):
        save(folder / name, 2)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_it_replaces_the_checkpoint_and_nothing_else(tmp_path, can_exchange):
    for name in ("with_notes", "shared/logs", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("was_a_file", "with_notes/notes.txt", "with_notes/__7_0.distcp"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "linked").symlink_to("elsewhere")
    names = sorted(path.name for path in tmp_path.iterdir())

    first, _ = succeed(save_over_what_is_there, slurm_ranks(1, 1), tmp_path, can_exchange)
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert [values_in(tmp_path / name) for name in names] == [{2}] * len(names)
    assert (tmp_path / "with_notes/notes.txt").read_text() == "mine"
    assert not (tmp_path / "with_notes/__7_0.distcp").exists()
    assert (tmp_path / "linked").is_symlink() and (tmp_path / "shared/logs").is_dir()
    assert first.output.count("is written in place, because that folder holds other folders") == 1


def save_to_a_bucket(path):
    """A mounted bucket renames an empty folder at most."""
    rename = Path.rename

    def rename_unless_full(source, target):
        if source.is_dir() and any(source.iterdir()):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return rename(source, target)

    Path.rename = rename_unless_full
    save = saver("fabric_mesh")
    save(path, 1)
    save(path, 2)


def test_a_filesystem_that_cannot_rename_folders_is_written_in_place(tmp_path):
    path = tmp_path / "run/last.ckpt"
    first, _ = succeed(save_to_a_bucket, slurm_ranks(2), path)
    assert list(path.parent.iterdir()) == [path] and values_in(path) == {2}
    assert first.output.count("its filesystem can't rename folders") == 1


def no_space():
    raise OSError("No space left on device")


def fail_in_the_second_save(path):
    save = saver("fabric_mesh")
    save(path, 1)
    save(path, 2, Fatal(no_space))


def test_a_failed_write_leaves_the_previous_checkpoint_and_nothing_else(start, tmp_path):
    path = tmp_path / "run/last.ckpt"
    job = start(command=python(fail_in_the_second_save, path))
    assert job.finish() == [1, 1] and "No space left" in job.output, job.output
    assert list(path.parent.iterdir()) == [path] and values_in(path) == {1}


def save_one_file_onto_a_folder(path):
    with pytest.raises(IsADirectoryError):
        saver("fabric_one_file")(path, 1)


def test_one_file_never_replaces_a_folder_of_the_users(tmp_path):
    (tmp_path / "notes.txt").touch()
    succeed(save_one_file_onto_a_folder, slurm_ranks(2), tmp_path)
    assert (tmp_path / "notes.txt").exists()
