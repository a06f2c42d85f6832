"""``init()`` and ``shutdown()``."""

import atexit
import dataclasses
import multiprocessing
import os
import random
import re
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_distinit as distinit
from tests.frontends.checks import assert_rank_1_is_named
from tests.support import internals
from tests.support.forked import attempt, bare_ranks, slurm_ranks, succeed, values
from tests.support.model import fit
from tests.support.platforms import kubeflow, skypilot
from tests.support.processes import free_port
from tests.support.scripts import python


def init_twice_and_again_after_shutdown():
    info = distinit.init("gloo", seed=3, start_method="spawn")
    drawn = random.random(), torch.rand(1).item()
    assert distinit.init(start_method="fork") == info
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.rank = 5
    distinit.shutdown(synchronize=True)
    distinit.shutdown(synchronize=True)
    assert not dist.is_initialized()
    assert distinit.get_rank() == info.rank
    assert distinit.init("gloo") == info
    return info, drawn, multiprocessing.get_start_method(), distinit.all_gather(info.is_main)


def unset_start_method(function):
    multiprocessing.set_start_method(None, force=True)
    return function()


def test_the_record_on_uneven_nodes():
    results = values(unset_start_method, slurm_ranks(2, 1), init_twice_and_again_after_shutdown)
    places = [(0, 3, 0, 2, 0), (1, 3, 1, 2, 0), (2, 3, 0, 1, 1)]
    expected = [distinit.DistInfo(*place, torch.device("cpu"), "gloo", "slurm") for place in places]
    assert [result[0] for result in results] == expected
    assert all(result[1:] == (results[0][1], "spawn", [True, False, False]) for result in results)


def alone():
    before = dict(os.environ)
    info = distinit.init("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    changed = {name for name, value in os.environ.items() if before.get(name) != value}
    return info.world_size, info.launcher, total.item(), {name for name in changed if "NCCL" not in name}


def test_lone_processes_share_no_port_and_export_nothing():
    assert values(alone, [{"MASTER_PORT": 29500}] * 2) == [(1, "none", 1.0, set())] * 2


def adopt(path, by_us):
    url = f"file://{path}?rank={os.environ['OWN']}&world_size=2"
    if not by_us:
        dist.init_process_group("gloo", url)
    group = dist.group.WORLD
    info = distinit.init("gloo", init_method=url if by_us else None)
    assert by_us or dist.group.WORLD is group
    return info.rank, info.world_size, info.local_rank, info.local_world_size, distinit.all_gather(1)


@pytest.mark.parametrize("by_us", [False, True])
def test_a_group_that_no_launcher_knows_of(tmp_path, by_us):
    results = values(adopt, [{"OWN": 0}, {"OWN": 1}], tmp_path / "store", by_us)
    assert results == [(0, 2, 0, 2, [1, 1]), (1, 2, 1, 2, [1, 1])]


def init_with(arguments):
    info = distinit.init(**{"backend": "gloo", **arguments})
    size = distinit.get_world_size()
    distinit.shutdown(synchronize=True)
    assert distinit.get_world_size() == size
    return info.rank, info.world_size, info.launcher, size


def test_an_address_of_the_users_own():
    arguments = {"init_method": f"tcp://127.0.0.1:{free_port()}"}
    assert values(init_with, slurm_ranks(2), arguments) == [(0, 2, "slurm", 2), (1, 2, "slurm", 2)]


def test_a_forced_launcher():
    assert values(init_with, slurm_ranks(2), {"launcher": "none"}) == [(0, 1, "none", 1)] * 2


def then_a_trainer():
    distinit.init("gloo")
    return fit()["group"], distinit.init().world_size


def test_a_trainer_shares_the_group():
    assert values(then_a_trainer, bare_ranks(2)) == [([0, 2], 2), ([1, 2], 2)]


BAD = {
    "backend": ("smoke signals", "backend='smoke signals' is not available"),
    "timeout": ("soon", r"timeout='soon' is not a length of time"),
    "launcher": ("pigeon", r"launcher='pigeon' is not a launcher"),
    "init_method": ("localhost:1", "init_method='localhost:1' is not a URL"),
    "start_method": ("clone", "start_method='clone' is not a choice"),
    "afinity": (None, "afinity=None is not an option. The options are affinity, "),
    "l2_fetch_granularity": (7, "l2_fetch_granularity=7 is not a choice"),
    "preemption_checkpoint": ("a.ckpt", "preemption_checkpoint='a.ckpt' needs a Trainer"),
}


def try_bad_arguments():
    for name, (value, message) in BAD.items():
        with pytest.raises((TypeError, ValueError), match=message):
            distinit.init(**{name: value})
    assert not dist.is_initialized()
    distinit.init("gloo", timedelta(seconds=5))
    distinit.init(affinity=None)


def test_bad_arguments_are_named_and_spoil_nothing():
    (outcome,) = succeed(try_bad_arguments, [{}])
    assert "init() has run already, so {'affinity': None} has no effect" in outcome.output


def together_and_then_alone():
    return init_with({})[1], init_with({"launcher": "none"})[1]


def test_ranks_may_go_on_alone():
    assert values(together_and_then_alone, slurm_ranks(2)) == [(2, 1)] * 2


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_RANK": 1},
        {"WORLD_SIZE": 2},
        skypilot(0, 1, "127.0.0.1", 1) | {"LOCAL_RANK": 1, "WORLD_SIZE": 2},
    ],
)
def test_one_of_several_processes_never_runs_alone(variables):
    (outcome,) = attempt(init_with, [variables], {})
    assert re.match("LaunchError: .*=[12] shows that this is one of several", outcome.error)


def test_a_worker_with_a_port_and_no_rank_is_warned():
    (outcome,) = succeed(init_with, [{"MASTER_PORT": free_port()}], {})
    assert "so it runs as a job of its own" in outcome.output


def test_on_a_platform_each_node_is_a_rank_unless_the_script_has_numbered_its_workers():
    port = free_port()
    nodes = [skypilot(node, 2, "127.0.0.1", port) for node in range(2)]
    assert values(init_with, nodes, {}) == [(0, 2, "skypilot", 2), (1, 2, "skypilot", 2)]
    pod = kubeflow(0, 1, "127.0.0.1", free_port()) | {"WORLD_SIZE": 2, "PET_NPROC_PER_NODE": 2}
    assert [found[:2] for found in values(init_with, [pod, pod | {"RANK": 1}], {})] == [(0, 2), (1, 2)]


def fork_after_init():
    distinit.init("gloo")
    if (child := os.fork()) == 0:
        os.environ.update(RANK="1", WORLD_SIZE="2")
        try:
            distinit.init()
        except distinit.LaunchError as error:
            os._exit(7 * ("forked after init()" in str(error)))
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_fork_that_is_meant_as_a_rank_does_not_get_its_parents_record():
    assert values(fork_after_init, [{}]) == [7]


def exit_the_process():
    atexit.register(print, "exit work")
    if not distinit.init("gloo").is_main:
        time.sleep(1)
        Path("late").touch()
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    sys.stdout.reconfigure(line_buffering=False, write_through=False)
    print("buffered")
    distinit.shutdown(exit_process=True)
    print("after")
    return batches


def test_exit_process_waits_for_all_and_then_runs_nothing_more(start, tmp_path):
    job = start(command=python(exit_the_process))
    job.wait_for_exit(0)
    assert (tmp_path / "late").exists()
    assert job.finish() == [0, 0], job.output
    counts = [job.output.count(text) for text in ("buffered", "exit work", "after", "Traceback")]
    assert counts == [2, 0, 0, 0]


def shut_down_in_a_finally_block():
    try:
        _ = 1 / distinit.init("gloo").is_main
        dist.all_reduce(torch.ones(1))
    finally:
        distinit.shutdown(exit_process=True)


def test_shutdown_in_a_finally_block_hides_no_error(start):
    job = start(command=python(shut_down_in_a_finally_block))
    assert 0 not in job.finish(), job.output
    assert_rank_1_is_named(job.output, "raised ZeroDivisionError")


def shut_down_while_the_destroy_hangs():
    internals.set_seconds_to_destroy_the_group(1)
    distinit.init("gloo")
    dist.destroy_process_group = lambda: time.sleep(600)
    distinit.shutdown()
    distinit.shutdown()
    try:
        distinit.init("gloo", timedelta(seconds=0.1))
    except RuntimeError as error:
        print("went on" * ("still being destroyed" in str(error)))


def test_a_destroy_that_hangs_holds_up_neither_shutdown_nor_the_exit(start):
    job = start(command=python(shut_down_while_the_destroy_hangs))
    assert job.finish() == [0, 0], job.output
    assert (job.output.count("was not destroyed"), job.output.count("went on")) == (2, 2)


def pause_together_and_then_alone():
    info = distinit.init("gloo", stall_timeout=timedelta(seconds=2))
    for _ in range(3):  # Gloo counts these, and so the ranks' counts may differ.
        (dist.send if info.rank else dist.recv)(torch.ones(1), 1 - info.rank)
    if info.rank:
        dist.isend(torch.ones(1), 0, tag=1)
    distinit.barrier()
    time.sleep(4)
    distinit.barrier()
    print("after the pause")
    time.sleep(600 * info.rank)
    distinit.barrier()


@pytest.mark.slow
def test_a_pause_of_all_is_no_stall_but_keeping_another_waiting_is(start):
    job = start(command=python(pause_together_and_then_alone))
    assert 0 not in job.finish(), job.output
    assert job.output.count("after the pause") == 2
    assert_rank_1_is_named(job.output, "fell behind")


def init_beside_a_rank_that_connects_slowly():
    connect = dist.init_process_group

    def connect_slowly(*args, **kwargs):
        connect(*args, **kwargs)
        time.sleep(0.5)
        Path("connected").touch()

    if os.environ["RANK"] == "1":
        dist.init_process_group = connect_slowly
    distinit.init()
    return Path("connected").exists()


def test_no_rank_can_leave_while_another_is_still_connecting():
    assert values(init_beside_a_rank_that_connects_slowly, bare_ranks(3)) == [True] * 3
