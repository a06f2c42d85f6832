import os
import resource
import signal

import fsspec
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_distinit import AffinityDDPStrategy
from tests.support.actions import ask_to_stop
from tests.support.forked import attempt, values


def save(checkpoint, path, **arguments):
    strategy = AffinityDDPStrategy(**arguments)
    strategy.save_checkpoint(checkpoint, path)
    strategy.checkpoint_io.teardown()


def save_onto_a_full_disk(path, is_async):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    os.environ["TMPDIR"] = "/dev/shm"
    save({"weights": torch.ones(100_000)}, path, checkpoint_io=AsyncCheckpointIO() if is_async else None)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_full_disk_leaves_the_previous_checkpoint_and_nothing_else(tmp_path, is_async):
    save({"step": 1}, tmp_path / "last.ckpt")
    assert attempt(save_onto_a_full_disk, [{}], tmp_path / "last.ckpt", is_async)[0].error
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]
    assert torch.load(tmp_path / "last.ckpt") == {"step": 1}


def test_a_kill_in_mid_write_leaves_the_previous_checkpoint_and_its_litter_is_cleared(start, tmp_path):
    save({"step": 1}, tmp_path / "stop.ckpt")
    plan = {"strategy": {"preemption_checkpoint": "stop.ckpt"}, "save_seconds": 600}
    job = start(**plan, env={"TMPDIR": "/dev/shm"}, at={"step1": {"0": ask_to_stop}})
    job.signal(signal.SIGKILL, job.wait_for("saving"))
    assert 0 not in job.finish()
    assert torch.load(tmp_path / "stop.ckpt") == {"step": 1}
    (litter,) = tmp_path.glob(".*.partial")
    os.utime(litter, (0, 0))
    save({"step": 2}, tmp_path / "stop.ckpt")
    assert not litter.exists()


def test_a_remote_path_still_works():
    save({"step": 1}, "memory://bucket/last.ckpt")
    with fsspec.open("memory://bucket/last.ckpt") as file:
        assert torch.load(file) == {"step": 1}


class Recording(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.saved = checkpoint, path


def writer_inside_async():
    return type(AffinityDDPStrategy(checkpoint_io=AsyncCheckpointIO()).checkpoint_io.checkpoint_io).__name__


def test_the_users_own_writer_gets_the_real_path_and_an_empty_wrapper_gets_ours():
    writer = Recording()
    save({"step": 1}, "last.ckpt", checkpoint_io=writer)
    assert writer.saved == ({"step": 1}, "last.ckpt")
    assert values(writer_inside_async, [{}]) == ["_AtomicCheckpointIO"]
