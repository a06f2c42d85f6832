"""Jobs that Slurm really requeues, and the manual's recipes for them."""

import pickle
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import submitit
import torch

from tests.frontends import loop
from tests.requeue.project import (
    Project,
    check_one_run,
    noted,
    recipe,
    rows_of,
    run,
    run_undisturbed,
    seconds_to_restart,
    write_script,
)
from tests.support.actions import idle, kill, mark, wait_for, wait_for_agreed_stop
from tests.support.processes import ROOT
from tests.support.scripts import python

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

STAMPED = "outputs/%Y-%m-%d/%H-%M-%S"
JOB = "$(squeue --noheader --states=RUNNING --format=%i)"
# A requeued job would wait for two minutes. Slurm refuses its credential if it starts within seconds.
RELEASE = """
    waiting=$(squeue --noheader --states=PENDING --format='%i %r' | sed -n 's/ BeginTime//p')
    if test -n "$waiting"; then sleep 3; scontrol update job=$waiting StartTime=now || true; fi"""
UNTIL_DONE = f'\nwhile test -n "$(squeue --noheader)"; do {RELEASE}; sleep 0.3; done'
ENVIRONMENT = f"export PATH={Path(sys.executable).parent}:$PATH"


def when(condition):
    """A shell command that waits for a condition, and fails if the job ends first."""
    return f'until {condition}; do test -n "$(squeue --noheader)"; {RELEASE}; sleep 0.2; done'


@pytest.fixture(scope="session")
def undisturbed(zygote, tmp_path_factory):
    return run_undisturbed(zygote, tmp_path_factory.mktemp("undisturbed"))


def follow(cluster, commands):
    """Run commands that submit a job, and see it through. Returns all that it has printed."""
    finished = cluster.attempt(f"{ENVIRONMENT}\n{commands}\n{UNTIL_DONE}", timeout=540)
    logs = (path for pattern in ("*.out", "*.err") for path in sorted(cluster.folder.rglob(pattern)))
    output = finished.output + "".join(path.read_text() for path in logs)
    print(output)
    assert finished.status == 0
    return output


def batch(cluster, project, script, meanwhile="", options="-N2 -n2"):
    write_script(cluster.folder, project)
    (cluster.folder / "job.sh").write_text(f"#!/bin/bash\n{script}")
    return follow(cluster, f"sbatch --open-mode=append {options} job.sh\n{meanwhile}")


def interrupt(command="scancel --signal=USR1"):
    return f"{when('test -e at.5')}; {command} {JOB}"


def retry_once(project):
    if not Path("at.5").exists():
        with suppress(ZeroDivisionError):
            trainer = project.new_trainer()
            trainer.loggers, trainer.callbacks, trainer.fit_loop.run = [], [], lambda: 1 / 0
            project.fit(trainer)
    project.fit()


def test_a_requeued_job_is_one_run_after_a_retry_and_with_hpc(cluster, tmp_path, undisturbed):
    project = Project(
        at={5: wait_for_agreed_stop}, main=retry_once, folder=STAMPED, arguments={"ckpt_path": "hpc"}
    )
    batch(cluster, project, recipe("USR1@120\nsrun python"), interrupt())
    assert noted(tmp_path, "starts") == [0, 6]
    assert check_one_run(tmp_path) == undisturbed


def test_a_job_that_slurm_takes_away_goes_on_from_a_periodic_checkpoint(cluster, tmp_path, undisturbed):
    project = Project(at={5: idle}, folder=STAMPED, every_n_steps=3)
    batch(cluster, project, "srun python train.py", interrupt("scontrol requeue"))
    assert noted(tmp_path, "starts") == [0, 4]
    assert check_one_run(tmp_path) == undisturbed


def test_a_job_that_an_array_task_has_submitted_requeues_itself(cluster, tmp_path):
    """It inherits the task's variables, and a restart count."""
    write_script(tmp_path, Project(at={5: wait_for_agreed_stop}))
    task = (
        "echo >>tasks; SLURM_RESTART_COUNT=1 sbatch --open-mode=append -N2 -n2 --wrap 'srun python train.py'"
    )
    output = follow(cluster, f"sbatch --array=4 --wrap {shlex.quote(task)}\n{interrupt()}")
    assert (tmp_path / "tasks").read_text() == "\n"
    assert noted(tmp_path, "starts") == [0, 6]
    (checkpoint,) = tmp_path.glob("runs/*.ckpt")
    assert "_" not in checkpoint.name
    assert "was restarted" not in output


def test_the_job_stops_ahead_of_a_time_limit_that_only_squeue_knows(cluster, tmp_path):
    project = Project(strategy={"preemption_checkpoint": "stop.ckpt"}, trainer={"max_epochs": -1})
    output = batch(cluster, project, "srun env -u SLURM_JOB_END_TIME python train.py", options="-N2 -n2 -t1")
    assert "saw the job's time limit coming" in output
    assert torch.load(tmp_path / "stop.ckpt", weights_only=True)["global_step"] > 0


# The testbed's Slurm signals every process of a step. With cgroups, Slurm may signal only the tasks.
TO_ALL = f"scancel --signal=USR1 {JOB}"
TO_TASKS = "kill -USR1 $(cat task.*)"


def test_each_wrapper_and_torchrun_recipe_passes_the_signal_on(cluster, tmp_path, undisturbed):
    """Each attempt of one job takes the next recipe, which saves four starts."""

    def as_task(text):
        return f"srun sh -c 'echo $$ >task.$SLURM_PROCID; exec bash -c \"$0\"' {shlex.quote(recipe(text))}"

    attempts = {
        1: (as_task("exec python"), TO_TASKS),
        4: (as_task("child=$!"), TO_TASKS),
        6: (as_task("agent=$!"), TO_TASKS),
        9: (as_task("agent=$!"), TO_ALL),
        13: (recipe("--signals-to-handle"), TO_ALL),
    }
    for count, script in enumerate([*(script for script, _ in attempts.values()), as_task("child=$!")]):
        (tmp_path / f"{count}.sh").write_text(script.replace("--nproc-per-node=2", "--nproc-per-node=1"))
    signals = "\n".join(f"{when(f'test -e at.{step}')}; {signal}" for step, (_, signal) in attempts.items())
    project = Project(at=dict.fromkeys(attempts, wait_for_agreed_stop), folder=STAMPED)
    output = batch(cluster, project, "source ./${SLURM_RESTART_COUNT:-0}.sh", signals)
    assert noted(tmp_path, "starts") == [0, *(step + 1 for step in attempts)]
    assert check_one_run(tmp_path) == undisturbed
    assert output.count("The training has ended with status 0.") == 2


def test_a_loop_around_srun_goes_on_after_a_rank_is_killed(cluster, tmp_path, undisturbed):
    project = Project(at={7: kill}, every_n_steps=3, folder=STAMPED, arguments={"ckpt_path": "hpc"})
    batch(cluster, project, f"echo >>attempts\n{recipe('for try in')}")
    assert (tmp_path / "attempts").read_text() == "\n"
    assert noted(tmp_path, "starts") == [0, 6]
    assert check_one_run(tmp_path) == undisturbed
    print(f"{seconds_to_restart(tmp_path, 7):.1f} s from the kill to the next step")


class Resubmitted(submitit.helpers.Checkpointable):
    def __call__(self, project):
        run(project)


def submit(function, project):
    executor = submitit.SlurmExecutor("submitit", max_num_timeout=1)
    # In a job this short, submitit takes every signal for the time limit.
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=10)
    executor.submit(function, project)


def with_submitit(cluster, function, actions, meanwhile):
    return follow(cluster, f"{shlex.join(python(submit, function, Project(at={5: actions})))}\n{meanwhile}")


def results(folder):
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("submitit/*_result.pkl"))]


def wait_for_both_signals():
    wait_for_agreed_stop()
    mark("stopping")
    wait_for("signalled")


PREEMPTION = f"""{interrupt("scancel --signal=TERM")}
    {when("test -e mark.stopping")}; scancel --signal=USR2 {JOB}; sleep 1; touch mark.signalled"""


@pytest.mark.parametrize(
    ("action", "meanwhile"),
    [(wait_for_agreed_stop, interrupt("scancel --signal=USR2")), (wait_for_both_signals, PREEMPTION)],
    ids=["its signal", "SIGTERM first"],
)
def test_submitit_requeues_after_the_ranks_have_saved(cluster, tmp_path, undisturbed, action, meanwhile):
    output = with_submitit(cluster, Resubmitted(), action, meanwhile)
    assert output.count("Calling checkpoint method") == 1
    assert noted(tmp_path, "starts") == [0, 6]
    assert check_one_run(tmp_path) == undisturbed
    assert results(tmp_path) == [("success", None)] * 2


class ResubmittedLoop(submitit.helpers.Checkpointable):
    def __call__(self, plan):
        loop.main(plan)


def test_submitit_requeues_a_hand_written_loop_after_it_has_saved(cluster, tmp_path):
    plan = loop.Loop(loader={"num_workers": 1}, at={5: {"all": loop.wait_for_a_stop_unless_requeued}})
    signal = f"{when('test -e mark.5.0 -a -e mark.5.1')}; scancel --signal=USR2 {JOB}"
    output = follow(cluster, f"{shlex.join(python(submit, ResubmittedLoop(), plan))}\n{signal}")
    assert output.count("Calling checkpoint method") == 1
    assert loop.take_steps(tmp_path) == [list(range(1, loop.STEPS + 1))] * 2
    assert results(tmp_path) == [("success", None)] * 2


def test_when_submitit_refuses_it_reports_that_and_the_checkpoint_remains(cluster, tmp_path):
    with_submitit(cluster, run, wait_for_agreed_stop, interrupt("scancel --signal=USR2"))
    ((outcome, error),) = results(tmp_path)
    assert outcome == "error" and "timed-out and not checkpointable" in error
    (checkpoint,) = tmp_path.glob("runs/*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 6


HYDRA = f"python {ROOT}/examples/hydra_project/train.py trainer.accelerator=cpu trainer.max_epochs=12"


@pytest.mark.parametrize(
    ("command", "signal"),
    [
        (f"sbatch --open-mode=append -N2 -n2 --wrap 'srun {HYDRA} hydra.job.chdir=true'", "USR1"),
        (f"{HYDRA} cluster=slurm hydra.launcher.timeout_min=10 --multirun", "USR2"),
    ],
    ids=["sbatch", "submitit launcher"],
)
def test_the_hydra_example_is_one_run(cluster, tmp_path, command, signal):
    queued = 'until test -n "$(squeue --noheader)"; do sleep 0.1; done'
    saved = when("find . -name last.ckpt | grep -q .")
    output = follow(
        cluster, f"{command} &\n{queued}; {saved}; scancel --signal={signal} {JOB}{UNTIL_DONE}; wait $!"
    )
    assert "Restored all states" in output
    (log,) = tmp_path.rglob("metrics.csv")
    rows = rows_of(log)
    assert [int(row["step"]) for row in rows if "train_loss" in row] == list(range(3, 12 * 32, 4))
    scores = [float(row["val_loss"]) for row in rows if "val_loss" in row]
    assert len(scores) == 12
    assert f"The best validation loss is {min(scores):.4f}, in {log.parent}/checkpoints/" in output
