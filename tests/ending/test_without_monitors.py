"""Jobs that need no monitors, or can't have them, or adopt them."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch.distributed as dist

import lightning_distinit as distinit
from tests.ending.job import take_history
from tests.support import internals
from tests.support.actions import kill, wait_for
from tests.support.forked import bare_ranks, succeed, values
from tests.support.model import fit
from tests.support.processes import ROOT, run, run_together
from tests.support.scripts import python


@pytest.mark.parametrize(
    ("options", "count"), [({"preemption_checkpoint": "a.ckpt"}, 0), ({"stall_timeout": 60}, 2)]
)
def test_a_lone_rank_has_helper_processes_only_for_a_stall_timeout(start, options, count):
    job = start(1, launcher="popen", strategy=options, at={"step1": {"0": partial(wait_for, "go")}})
    job.wait_for("step1.0")
    assert len(job.processes()) == 1 + count
    (job.folder / "mark.go").touch()
    assert job.finish() == [0]


def ports_and_threads_after_a_lone_fit():
    fit()
    dist.destroy_process_group()
    return internals.listening_ports(psutil.Process()), [thread.name for thread in threading.enumerate()]


def test_a_lone_rank_leaves_no_port_and_no_thread_behind_its_group():
    assert values(ports_and_threads_after_a_lone_fit, [{}]) == [([], ["MainThread"])]


def test_an_old_backport_beside_the_package_does_not_hide_the_standard_library(tmp_path):
    """As enum34 does, in site-packages. A rank imports the standard library's module first."""
    shutil.copytree(ROOT / "lightning_distinit", tmp_path / "lightning_distinit")
    (tmp_path / "enum.py").write_text("raise ImportError('an old backport')")
    for outcome in succeed(init_from_a_copy, bare_ranks(2), tmp_path):
        assert outcome.value
        assert "guard is off" not in outcome.output


def init_from_a_copy(folder, **options):
    internals.start_monitors_from(folder)
    distinit.init("gloo", **options)
    return internals.has_monitor()


def test_a_helper_that_cannot_start_gives_its_own_error(tmp_path):
    first, _ = succeed(init_from_a_copy, bare_ranks(2), tmp_path)
    assert not first.value
    assert (
        "guard is off: rank 0 can't start the coordinator (ModuleNotFoundError: No module named"
        in first.output
    )
    assert "must reach" not in first.output


def fit_with_few_descriptors(spare):
    """Returns once a Trainer has run, although the limit leaves the monitors too little."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + spare - 1, hard))

    with internals.around_start_of_monitors(
        restrict, partial(resource.setrlimit, resource.RLIMIT_NOFILE, (hard, hard))
    ):
        return fit({"strategy": {"preemption_checkpoint": "a.ckpt"}})["group"], internals.has_monitor()


@pytest.mark.parametrize("spare", [1, 8])
def test_too_few_descriptors_are_named_with_the_options_that_are_lost(spare):
    first, second = succeed(fit_with_few_descriptors, bare_ranks(2), spare)
    assert (first.value, second.value) == (([0, 2], False), ([1, 2], False))
    assert first.output.count("Too many open files") == 1, first.output
    assert "preemption_checkpoint has no effect" in first.output
    assert "stall_timeout" not in first.output


def test_without_glibc_lightning_requeues_and_the_job_resumes(start, tmp_path):
    env = {"SLURM_JOB_ID": 77, "SLURM_JOB_NAME": "x", "SLURM_NTASKS": 2, "SLURM_STEP_ID": os.getpid()}
    plan = {"first": internals.pretend_to_lack_glibc, "trainer": {"max_epochs": 1}}
    job = start(env=env, **plan, at={"on_train_end": {"all": partial(kill, signal.SIGUSR1)}})
    assert job.finish() == [0, 0], job.output
    assert job.output.count("The failure guard is off: it needs Linux with glibc") == 1
    assert "requeue 77" in (tmp_path / "scontrol.calls").read_text()
    take_history(tmp_path)
    job = start(env=env | {"SLURM_RESTART_COUNT": 1}, **plan)
    assert job.finish() == [0, 0], job.output
    assert "hpc_ckpt_1.ckpt" in job.output
    assert not [kind for history in take_history(tmp_path) for kind, _ in history if kind == "train"]


def wait_for_all_children():
    distinit.init("gloo")
    assert (os.getpid(), internals.has_monitor()) == (1, True)
    child, reaped = subprocess.Popen([sys.executable, "-S", "-c", "pass"]), []
    with suppress(ChildProcessError):
        while True:
            reaped.append(os.wait()[0])
    assert child.pid in reaped
    distinit.barrier()


@pytest.mark.slow
def test_as_process_1_a_loop_over_all_children_ends():
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if run([*container, "true"]).status:
        pytest.skip("needs user namespaces")
    commands = [([*container, *python(wait_for_all_children)], env) for env in bare_ranks(2)]
    for finished in run_together(commands, timeout=90):
        assert finished.status == 0, finished.output
