import errno
import os
import resource
import signal
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_distinit import AffinityDDPStrategy, SlurmAutoEnv
from tests.ending.scenario import Model, current_trainer
from tests.support.actions import ask_to_stop, boom, kill, wait_for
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


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_full_disk_leaves_the_previous_checkpoint_and_nothing_else(tmp_path, is_async):
    save({"step": 1}, tmp_path / "last.ckpt")
    assert attempt(save_onto_a_full_disk, [{}], tmp_path / "last.ckpt", is_async)[0].error
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]
    assert torch.load(tmp_path / "last.ckpt") == {"step": 1}


@pytest.mark.slow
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


def test_a_filesystem_that_cannot_rename_gets_its_checkpoints_and_one_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "replace", refuse)
    for step in (1, 2):
        save({"step": step}, tmp_path / "last.ckpt")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 2}]
    assert caplog.text.count("is written in place") == 1


def test_the_file_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    path, flushed = tmp_path / "last.ckpt", []

    def fsync(descriptor):
        file = Path(f"/proc/self/fd/{descriptor}").readlink()
        flushed.append(("folder" if file == tmp_path else torch.load(file), path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    save({"step": 1}, path)
    assert flushed == [({"step": 1}, False), ("folder", True)]


def test_a_filesystem_may_lack_fsync_but_a_failed_one_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    def fail(number, descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", partial(fail, errno.EINVAL))
    save({"step": 1}, tmp_path / "last.ckpt")
    monkeypatch.setattr(os, "fsync", partial(fail, errno.EDQUOT))
    with pytest.raises(OSError, match="quota"):
        save({"step": 2}, tmp_path / "last.ckpt")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 1}]


def fit_with_asynchronous_writes(scenario, _):
    scenario.trainer = {"plugins": [SlurmAutoEnv(), AsyncCheckpointIO()]}
    scenario.new_trainer().fit(Model(scenario))


def save_twice():
    for name in ("first.ckpt", "queued.ckpt"):
        current_trainer().save_checkpoint(name)


def save_twice_and_fail_on_rank_1(failure):
    save_twice()
    if current_trainer().global_rank == 1:
        wait_for("saving")
        failure()


@pytest.mark.slow
@pytest.mark.parametrize("failure", [kill, boom])
def test_asynchronous_writes_are_finished_when_another_rank_fails(start, tmp_path, failure):
    at = {"step2": {"all": partial(save_twice_and_fail_on_rank_1, failure)}}
    job = start(main=fit_with_asynchronous_writes, save_seconds=4, at=at)
    assert 0 not in job.finish(), job.output
    assert [torch.load(path, weights_only=False)["global_step"] for path in tmp_path.glob("*.ckpt")] == [2, 2]


def test_a_remote_path_still_works():
    save({"step": 1}, "memory://bucket/last.ckpt")
    with fsspec.open("memory://bucket/last.ckpt") as file:
        assert torch.load(file) == {"step": 1}


class Recording(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.saved = checkpoint, path


def writer_inside_async():
    return type(AffinityDDPStrategy(checkpoint_io=AsyncCheckpointIO()).checkpoint_io.checkpoint_io).__name__


@pytest.mark.slow
def test_the_users_own_writer_gets_the_real_path_and_an_empty_wrapper_gets_ours():
    writer = Recording()
    save({"step": 1}, "last.ckpt", checkpoint_io=writer)
    assert writer.saved == ({"step": 1}, "last.ckpt")
    assert values(writer_inside_async, [{}]) == ["_AtomicCheckpointIO"]
