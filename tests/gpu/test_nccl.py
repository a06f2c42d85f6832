"""Real CUDA and NCCL. One GPU is enough: NCCL takes ranks with different NCCL_HOSTIDs for different hosts."""

import atexit
import ctypes
import json
import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from torch.utils.data import DataLoader

from tests.ending.job import nccl_on_one_gpu
from tests.support import internals
from tests.support.forked import slurm_ranks
from tests.support.jobs import assert_one_job, records_in, train_command
from tests.support.l2 import shorten_the_trial
from tests.support.model import Witness, fit, make_trainer
from tests.support.processes import run, run_together
from tests.support.scripts import python

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda"}


def l2():
    size = ctypes.c_size_t()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(size), 5) == 0
    return size.value


def two_ranks(command, **changes):
    commands = [(command, env | nccl_on_one_gpu(rank) | changes) for rank, env in enumerate(slurm_ranks(2))]
    return run_together(commands, timeout=120)


def test_two_ranks_train_and_leave_quietly(tmp_path):
    first, second = two_ranks(train_command(tmp_path, accelerator="cuda"))
    assert (first.status, second.status) == (0, 0), first.output + second.output
    records = records_in(tmp_path)
    assert_one_job(records, 2)
    assert [record["device"] for record in records] == ["cuda:0"] * 2
    assert not set(records[0]["cpus"]) & set(records[1]["cpus"])
    assert "backend nccl, L2 fetch" in first.output
    assert "NCCL" not in first.output + second.output
    assert "TCPStore" not in first.output + second.output


def fit_at_three_sizes():
    found = []
    for size in (32, None, 128):
        fit({**CUDA, "devices": 1, "strategy": {"l2_fetch_granularity": size}})
        found.append(l2())
    Path("found").write_text(json.dumps([found, str(dist.group.WORLD.bound_device_id)]))


def test_the_limit_is_set_and_a_lone_group_is_bound_to_no_device(tmp_path):
    finished = run(python(fit_at_three_sizes), cwd=tmp_path)
    assert finished.status == 0, finished.output
    assert json.loads((tmp_path / "found").read_text()) == [[32, 32, 128], "None"]


def identify_the_gpu():
    name, pci = internals.identify_gpu(0)
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(ctypes.c_size_t()), 5) != 0
    assert pci == internals.pci_id_by_nvml(name.split()[0]), (name, pci)


def test_cuda_and_nvml_agree_on_the_gpu_and_asking_makes_no_context():
    finished = run(python(identify_the_gpu))
    assert finished.status == 0, finished.output


def check_every_threads_mask():
    cpus = set(fit(CUDA)["cpus"])
    masks = [os.sched_getaffinity(int(thread.name)) for thread in Path("/proc/self/task").iterdir()]
    assert len(masks) > 4 and all(mask <= cpus for mask in masks), (cpus, masks)


def test_every_thread_of_cuda_and_nccl_is_on_the_ranks_cores():
    for finished in two_ranks(python(check_every_threads_mask)):
        assert finished.status == 0, finished.output


def fit_twice(folder):
    fit(CUDA)
    fit(CUDA, folder)


def test_a_later_trainer_shares_the_group(tmp_path):
    for finished in two_ranks(python(fit_twice, tmp_path)):
        assert finished.status == 0, finished.output
    assert_one_job(records_in(tmp_path), 2)


def test_spawned_ranks(tmp_path):
    finished = run(train_command(tmp_path, accelerator="cuda", devices=1, strategy={"start_method": "spawn"}))
    assert finished.status == 0, finished.output
    assert "NCCL" not in finished.output
    assert_one_job(records_in(tmp_path), 1)


def test_two_ranks_on_one_gpu_by_accident_hear_it_from_us(tmp_path):
    for finished in two_ranks(train_command(tmp_path, accelerator="cuda"), NCCL_HOSTID="same"):
        assert finished.status == 1
        assert "rank 0 and rank 1 would use the same GPU" in finished.output
        assert "Duplicate GPU" not in finished.output


def fit_and_explain():
    try:
        fit(CUDA)
    except dist.DistBackendError as error:
        internals.explain_hidden_gpus(error)
        raise


def test_a_real_nccl_error_can_carry_our_hint():
    for finished in two_ranks(python(fit_and_explain), NCCL_SOCKET_IFNAME="absent0"):
        assert finished.status == 1
        assert "--gpu-bind=none" in finished.output


def exit_with_a_collective_queued():
    internals.set_seconds_to_destroy_the_group(1)
    fit(CUDA)
    value = torch.ones(1 << 24, device="cuda")
    dist.all_reduce(value)
    time.sleep(6 * dist.get_rank())
    dist.all_reduce(value)
    if dist.get_rank() == 1:
        print(f"sum {value[-1].item()}")
    return value  # It lives on during the exit.


def test_a_queued_collective_outlasts_the_deadline_for_a_slow_peer():
    first, second = two_ranks(python(exit_with_a_collective_queued))
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert "sum 4.0" in second.output


def exit_with_a_live_graph():
    atexit.register(print, "the user's own exit work")
    fit(CUDA)
    value = torch.ones(1024, device="cuda")
    dist.all_reduce(value)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(value)
    graph.replay()
    return graph, value  # They live on during the exit.


def test_a_live_graph_that_holds_a_collective_does_not_hang_the_exit():
    for finished in two_ranks(python(exit_with_a_live_graph)):
        assert finished.status == 0, finished.output
        assert "the user's own exit work" in finished.output


def fit_without_and_with_auto():
    class Watch(Callback):
        def on_train_batch_end(self, *_):
            sizes.append(l2())

    shorten_the_trial()
    results = []
    for size in (None, "auto"):
        sizes = []
        seed_everything(0)
        strategy = {"l2_fetch_granularity": size}
        arguments = {"max_epochs": -1, "max_steps": 1500, "strategy": strategy, "callbacks": [Watch()]}
        results.append(fit(CUDA | arguments))
    assert results[0]["weights"] == results[1]["weights"]
    assert set(sizes) == {32, 64, 128} and len(set(sizes[-100:])) == 1, sizes


def test_auto_tries_every_size_settles_and_changes_no_result():
    for finished in two_ranks(python(fit_without_and_with_auto)):
        assert finished.status == 0, finished.output
        assert "had no effect" not in finished.output


def fit_with_syncs_forbidden():
    class Quiet(Witness):
        def training_step(self, batch, index):
            torch.cuda.set_sync_debug_mode("error" if 20 <= self.global_step < 25 else "default")
            loss = self.layer(batch.unsqueeze(1)).square().mean()
            self.log("loss", loss, prog_bar=True, batch_size=1)
            self.log("number", 0.1, batch_size=1)
            return loss

    # The clocks are compared at doubling intervals, and not in the steps that are checked.
    for bars in ([], [TQDMProgressBar()]):
        timed = ModelCheckpoint(train_time_interval=timedelta(hours=1))
        shown = {"enable_progress_bar": True, "enable_checkpointing": True, "callbacks": [timed, *bars]}
        trainer = make_trainer(accelerator="cuda", max_time={"hours": 1}, **shown)
        trainer.fit(Quiet(), DataLoader(torch.arange(80) / 80, pin_memory=True))


def test_a_step_never_waits_for_the_gpu():
    for finished in two_ranks(python(fit_with_syncs_forbidden)):
        assert finished.status == 0, finished.output


def work_on_in_rank_0():
    fit(CUDA)
    time.sleep(10 * (dist.get_rank() == 0))


def test_nobody_warns_when_rank_0_works_on_after_fit():
    for finished in two_ranks(python(work_on_in_rank_0)):
        assert finished.status == 0, finished.output
        assert "not destroyed" not in finished.output
