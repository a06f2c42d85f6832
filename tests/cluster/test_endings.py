"""Endings that need a real scheduler or a real network."""

import os
import re
import shlex
import signal
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

import lightning_distinit
from lightning_distinit.cgroups import cgroup_folders
from tests.cluster.test_mpi import MPICH, OPEN_MPI
from tests.ending.job import scenario_command, take_history
from tests.support.actions import (
    barrier,
    boom,
    carry_on,
    hold_gil,
    idle,
    kill,
    wait_for,
    wait_for_agreed_stop,
)
from tests.support.scripts import python

pytestmark = pytest.mark.cluster

LIMITS = ("memory.max", "memory.limit_in_bytes")
TRAINING = "until test -e history.1; do sleep 0.1; done"


def scenario(**plan):
    return shlex.join(scenario_command(**plan))


def test_a_killed_rank_0_ends_the_step(cluster):
    command = scenario(at={"step2": {"0": [partial(wait_for, "step2.1"), kill], "1": hold_gil}})
    finished = cluster.attempt(f"srun -N2 -n2 {command}")
    assert finished.status != 0
    assert "[rank 1] lightning-distinit: ending the job: rank 0 on node01" in finished.output


@pytest.mark.parametrize(
    "launcher", [f"{OPEN_MPI} -H node01,node02", f"{MPICH} -launcher fork"], ids=["Open MPI", "MPICH"]
)
def test_a_failure_under_mpi(cluster, launcher):
    finished = cluster.attempt(f"{launcher} -n 2 {scenario(at={'step2': {'1': boom, '0': idle}})}")
    assert finished.status != 0
    assert "[rank 0] lightning-distinit: ending the job: rank 1 on" in finished.output


def test_a_deadlock_across_nodes(cluster):
    finished = cluster.attempt(f"srun -N3 -n3 --kill-on-bad-exit {scenario(at={'step2': {'1': barrier}})}")
    assert finished.status != 0
    assert re.search(r"\n  rank 1 on node02 +barrier .*\n  ranks 0,2 +all_reduce ", finished.output), (
        finished.output
    )


@pytest.fixture
def cgroup():
    """One of 1 GiB, inside this process's own."""
    parent = next(one for one in cgroup_folders("memory", Path("/proc/self")) if any(one.glob("memory.*")))
    folder = parent / f"test-{os.getpid()}"
    with ExitStack() as undo:
        try:
            folder.mkdir()
            undo.callback(folder.rmdir)
            next(one for name in LIMITS if (one := folder / name).exists()).write_text(str(2**30))
        except (OSError, StopIteration):
            pytest.skip("This process may not make a memory cgroup.")
        yield folder


def join_and_fill(folder):
    (folder / "cgroup.procs").write_text(str(os.getpid()))
    lightning_distinit.init("gloo")
    held = []
    while lightning_distinit.get_rank() == 1:
        held.append(b"x" * 2**25)
        time.sleep(0.05)
    barrier()


def test_a_rank_that_outgrows_its_cgroup(cgroup, start):
    job = start(command=python(join_and_fill, cgroup))
    assert job.finish() == [1, -signal.SIGKILL], job.output
    assert re.search(
        r"rank 1 on \S+ was killed by SIGKILL for lack of memory: .* limit of 1.0 GiB", job.output
    )


@pytest.mark.timeout(420)
def test_the_job_survives_an_outage_and_ends_when_a_link_stays_down(cluster, tmp_path):
    # Each rank writes its own output and status: srun's own connection to node02 goes down too.
    at = {"step1": {"all": partial(wait_for, "restored")}, "step3": {"0": hold_gil, "1": carry_on}}
    command = scenario(at=at, strategy={"stall_timeout": 65})
    rank = f"{command} >out.$SLURM_PROCID 2>&1; echo $? >status.$SLURM_PROCID"
    cluster.run(
        f"""
        trap 'ip link set to-node02 up' EXIT
        srun -N2 -n2 sh -c {shlex.quote(rank)} &
        until test -e mark.step1.0 -a -e mark.step1.1; do sleep 0.1; done
        ip link set to-node02 down; sleep 48; ip link set to-node02 up
        touch mark.restored
        until test -e mark.step3.0 -a -e mark.step3.1 -o -e status.0; do sleep 0.1; done
        test ! -e status.0 -a ! -e status.1
        cp out.0 first.0; cp out.1 first.1
        ip link set to-node02 down
        timeout 100 sh -c 'until test -s status.0 -a -s status.1; do sleep 0.1; done'
        """,
        timeout=360,
    )
    assert "node02 (rank 1) has not answered for 40 s" in (tmp_path / "first.0").read_text()
    assert "node01 (rank 0) has not answered for 40 s" in (tmp_path / "first.1").read_text()
    assert "0" not in {(tmp_path / f"status.{rank}").read_text().strip() for rank in (0, 1)}
    assert "ending the job: rank 1 on node02 can't be reached" in (tmp_path / "out.0").read_text()
    assert "ending the job: rank 0 on node01 can't be reached from node02" in (tmp_path / "out.1").read_text()


def test_scancel_leaves_a_checkpoint(cluster, tmp_path):
    plan = {"trainer": {"max_epochs": 10_000}, "loader": {"num_workers": 1}}
    command = scenario(strategy={"preemption_checkpoint": "stop.ckpt"}, **plan)
    cancel = "scancel --signal=TERM $(squeue --noheader --format=%i)"
    finished = cluster.attempt(f"srun -N2 -n2 {command} & {TRAINING}; {cancel}; wait $!")
    assert finished.status == 143, finished.output
    assert "saved stop.ckpt" in finished.output


def wait_for_the_signal_in_the_first_attempt():
    if "SLURM_RESTART_COUNT" not in os.environ:
        wait_for_agreed_stop()


def test_an_array_task_requeues_itself_alone_and_resumes_despite_an_older_ckpt_path(cluster, tmp_path):
    # Task 0 only waits, to show that it is left alone. Task 1 takes the signal in its second epoch.
    cluster.run(f"srun -N1 -n2 {scenario(callback='every_epoch', trainer={'max_epochs': 1})}")
    take_history(tmp_path)
    at = {"step8": {"all": wait_for_the_signal_in_the_first_attempt}}
    command = scenario(ckpt_path="epoch.ckpt", trainer={"max_epochs": 3}, at=at)
    script = f"""
        echo $SLURM_ARRAY_TASK_ID >>starts
        if test $SLURM_ARRAY_TASK_ID = 1; then srun {command}; else
            until test -e mark.after_all; do sleep 0.2; done
        fi"""
    cluster.run(
        f"""
        rm mark.*
        job=$(sbatch --parsable -J bash --array=0-1 -N1 -n2 --requeue --wrap {shlex.quote(script)})
        until test -e mark.step8.0 -a -e mark.step8.1; do sleep 0.1; done
        scancel --signal=USR1 ${{job}}_1
        until test "$(squeue --noheader --jobs=${{job}}_1 --format=%T)" = PENDING; do sleep 0.3; done
        sleep 3
        scontrol update job=${{job}}_1 StartTime=now
        until test -e mark.end.0 -a -e mark.end.1; do sleep 0.1; done
        touch mark.after_all
        """
    )
    assert sorted((tmp_path / "starts").read_text().split()) == ["0", "1", "1"]
    batches = [value for history in take_history(tmp_path) for kind, value in history if kind == "train"]
    assert sorted(sample for batch in batches for sample in batch) == sorted([*range(24)] * 2)
