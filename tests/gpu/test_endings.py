"""The endings again, with two real NCCL ranks on one GPU."""

import json
import os
import re
import signal

import pytest
import torch

from tests.ending import test_deadlocks, test_outcome
from tests.ending.job import take_history
from tests.ending.scenario import current_trainer
from tests.ending.test_failures import BUG, HOW, assert_all_name, at
from tests.ending.test_healthy import CASES, assert_healthy
from tests.ending.test_preemption import ENDLESS, SAVE, stopped_at
from tests.support.actions import ask_to_stop, boom, idle

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("how", "place", "rank", "peers"),
    [
        ("exception", "step2", 1, "collective"),
        ("exception", "backward", 0, "collective"),
        ("thread", "validation1", 1, "collective"),
        ("SIGKILL", "step2", 0, "collective"),
        ("segfault", "backward", 1, "GIL"),
        ("sys.exit", "after", 1, "collective"),
        ("os._exit", "setup", 0, "asleep"),
    ],
)
def test_a_failure(start, how, place, rank, peers):
    action, cause = HOW[how]
    job = start(launcher="nccl", at=at(place, rank, action, peers))
    assert 0 not in job.finish(), job.output
    assert_all_name(job, [1 - rank], rank, cause)
    assert job.output.count("in boom") == (cause == BUG), job.output


def raise_with_a_collective_queued():
    torch.distributed.all_reduce(torch.ones(8, device="cuda"))
    boom()


def test_a_rank_that_raises_with_a_collective_still_queued(start):
    action = raise_with_a_collective_queued
    job = start(launcher="nccl", callback="OnExceptionCheckpoint", at=at("step2", 1, action, "asleep"))
    assert 0 not in job.finish(), job.output
    assert_all_name(job, [0], 1, BUG)
    assert job.output.count("in boom") == 1


def test_a_stall(start):
    job = start(launcher="nccl", strategy={"stall_timeout": 15}, at={"step2": {"1": idle}})
    assert 0 not in job.finish()
    assert_all_name(job, [0, 1], 1, "fell behind")


def keep_a_record():
    """Older versions of torch keep none unless they are asked to."""
    os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"


def enlarge_the_model():
    """NCCL may complete two different collectives if both are tiny."""
    layers = torch.nn.Linear(1, 2**19), torch.nn.Linear(2**19, 1)
    current_trainer().lightning_module.layer = torch.nn.Sequential(*layers)


@pytest.mark.parametrize("name", ["a gather", "log_dir", "sync_dist", "uneven shards"])
def test_a_deadlock(start, name):
    plan, patterns = test_deadlocks.CASES[name]
    at = {"setup": {"all": enlarge_the_model}, **plan.get("at", {})}
    job = start(launcher="nccl", first=keep_a_record, **plan | {"at": at})
    assert any(job.finish()), job.output
    assert all(re.search(pattern, job.output) for pattern in patterns), job.output


def gather_unevenly_and_wait():
    """Every rank waits for some seconds, in a barrier that is queued behind a kernel."""
    parts = [torch.ones(1 + rank, device="cuda") for rank in range(2)]
    torch.distributed.all_gather(parts, parts[torch.distributed.get_rank()].clone())
    torch.cuda._sleep(10**10)
    torch.distributed.barrier()


def test_an_uneven_all_gather_proves_no_deadlock(start):
    assert_healthy(
        start(launcher="nccl", first=keep_a_record, at={"step2": {"all": gather_unevenly_and_wait}})
    )


def keep_the_gpu_busy():
    """Only the GPU is slow: the host runs ahead."""
    current_trainer().lightning_module.layer.register_forward_hook(lambda *_: torch.cuda._sleep(10**8))


def test_a_slow_gpu_is_named_by_events(start):
    at = {"setup": {"1": keep_the_gpu_busy}}
    job = start(launcher="nccl", at=at, samples=800, trainer={"max_epochs": 1}, strategy=test_outcome.REPORT)
    assert job.finish(120) == [0, 0], job.output
    (slow,) = json.loads((job.folder / "reports/outcome.json").read_text())["slow_ranks"]
    assert (slow["rank"], slow["phase"]) == (1, "computing")


def test_the_timeout_ends_a_collective_whose_peer_has_stalled(start):
    job = start(launcher="nccl", strategy={"timeout": 15}, at={"step2": {"1": idle}})
    assert 0 not in job.finish(150)
    assert "Timeout(ms)=15000" in job.output


def test_sigterm_to_every_process(start, tmp_path):
    job = start(launcher="nccl", strategy=SAVE, loader={"num_workers": 2}, **ENDLESS)
    job.wait_for_history()
    job.signal(signal.SIGTERM)
    assert job.finish() == [143, 143], job.output
    assert torch.load(tmp_path / "stop.ckpt", map_location="cpu")["global_step"] == stopped_at(job)


def test_resuming_loses_and_repeats_nothing(start, tmp_path):
    assert start(launcher="nccl", strategy=SAVE).finish() == [0, 0]
    undisturbed = take_history(tmp_path)
    assert start(launcher="nccl", strategy=SAVE, at={"step8": {"1": ask_to_stop}}).finish() == [143, 143]
    assert start(launcher="nccl", strategy=SAVE, ckpt_path="stop.ckpt").finish() == [0, 0]
    assert take_history(tmp_path) == undisturbed


@pytest.mark.parametrize(
    "name", ["batch-size search", "rank 0 works on", "GIL held", "sys.exit(0)", "workers"]
)
def test_no_alarm(start, name):
    assert_healthy(start(launcher="nccl", **CASES[name]))
