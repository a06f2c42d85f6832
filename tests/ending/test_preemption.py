"""A stopped and resumed job does just what an undisturbed one does."""

import os
import re
import signal
import time
from functools import partial

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.ending.job import take_history
from tests.ending.scenario import Model, current_trainer
from tests.support.actions import ask_to_stop, boom, kill, linger, mark, wait_for, wait_for_agreed_stop

slow = pytest.mark.slow
SAVE = {"preemption_checkpoint": "stop.ckpt"}
ENDLESS = {"trainer": {"max_epochs": 10_000}, "step_seconds": 0.01}
ask_to_requeue = partial(ask_to_stop, signal.SIGUSR1)


def stopped_at(job, ranks=2):
    steps = re.findall(r"\[rank \d\] lightning-distinit: stopping at step (\d+): rank \d on ", job.output)
    assert len(steps) == ranks and len(set(steps)) == 1, job.output
    assert "Traceback" not in job.output, job.output
    return int(steps[0])


@pytest.mark.parametrize(
    ("places", "plan"),
    [
        (["step2", "step9"], {}),
        (["validation0"], {}),
        pytest.param(["step5", "validation1"], {}, marks=slow),
        pytest.param(["validation2"], {}, marks=slow),
        pytest.param(["setup"], {"trainer": {"num_sanity_val_steps": 2}}, marks=slow),
        pytest.param(["step8"], {"loader": {"num_workers": 2}}, marks=slow),
        pytest.param(["step0", "step6"], {"trainer": {"accumulate_grad_batches": 4}}, marks=slow),
        pytest.param(["step1", "step3"], {"trainer": {"val_check_interval": 2}}, marks=slow),
        pytest.param(["step7"], {"trainer": {"max_steps": 16, "max_epochs": -1}}, marks=slow),
        pytest.param(["step7"], {"stateful": True}, marks=slow),
        pytest.param(["step2"], {"own_sampler": True}, marks=slow),
        pytest.param(
            ["step2"], {"own_batch_sampler": True, "trainer": {"use_distributed_sampler": False}}, marks=slow
        ),
    ],
    ids=str,
)
def test_resuming_loses_and_repeats_nothing(start, tmp_path, places, plan):
    plan = plan | {"trainer": {"max_epochs": 3} | plan.get("trainer", {}), "strategy": SAVE}
    assert start(**plan).finish() == [0, 0]
    undisturbed = take_history(tmp_path)
    resume = {}
    for place in places:
        job = start(**plan, **resume, at={place: {"1": ask_to_stop}})
        assert job.finish() == [143, 143], job.output
        assert torch.load(tmp_path / "stop.ckpt", weights_only=True)["global_step"] == stopped_at(job)
        resume = {"ckpt_path": "stop.ckpt"}
    job = start(**plan, **resume)
    assert job.finish() == [0, 0], job.output
    assert take_history(tmp_path) == undisturbed
    assert "resum" not in job.output.lower() and "not exactly" not in job.output


@slow
def test_resuming_from_a_periodic_checkpoint_goes_on_with_the_unseen_samples(start, tmp_path):
    plan = {"strategy": SAVE, "callback": "every_4_steps"}
    start(**plan).finish()
    undisturbed = take_history(tmp_path)
    (tmp_path / "steps.ckpt").unlink()
    start(**plan, at={"step8": {"all": boom}}).finish()
    assert start(**plan, ckpt_path="steps.ckpt").finish() == [0, 0]
    assert take_history(tmp_path) == undisturbed


@pytest.mark.parametrize(
    ("launcher", "whom", "loader"),
    [
        ("srun", "everyone", {"num_workers": 2}),
        pytest.param("srun", "one by one", {}, marks=slow),
        pytest.param("srun", "everyone", {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=slow),
        pytest.param("popen", "launcher", {}, marks=slow),
        pytest.param("fork", "launcher", {}, marks=slow),
        pytest.param("torchrun", "launcher", {"num_workers": 1}, marks=slow),
    ],
    ids=str,
)
def test_sigterm_from_outside(start, tmp_path, launcher, whom, loader):
    job = start(launcher=launcher, strategy=SAVE, loader=loader, **ENDLESS)
    job.wait_for_history()
    for pids in {"everyone": [None], "one by one": [job.pids[1:], job.pids[:1]], "launcher": [job.pids]}[
        whom
    ]:
        job.signal(signal.SIGTERM, pids)
        job.pause(0.03)
    statuses = job.finish()
    if launcher == "torchrun":  # The agent has a traceback and a status of its own.
        assert 0 not in statuses
        step = int(re.search(r"stopping at step (\d+)", job.output)[1])
    else:
        assert set(statuses) == {143}, job.output
        step = stopped_at(job)
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["stop.ckpt"]
    assert torch.load(tmp_path / "stop.ckpt", weights_only=True)["global_step"] == step
    assert [sum(kind == "train" for kind, _ in history) for history in take_history(tmp_path)] == [step] * 2


@slow
def test_a_slow_write_outlasts_the_deadline_and_further_signals(start, tmp_path):
    job = start(strategy=SAVE, save_seconds=11, loader={"num_workers": 1}, at={"step2": {"0": ask_to_stop}})
    job.wait_for("saving")
    job.signal(signal.SIGTERM)
    assert job.finish() == [143, 143], job.output
    assert torch.load(tmp_path / "stop.ckpt", weights_only=False)["global_step"] == 3


def handle_sigterm():
    signal.signal(signal.SIGTERM, lambda *_: mark("handled"))


def test_without_the_option_on_exception_still_saves_and_the_users_handler_runs(start, tmp_path):
    job = start(first=handle_sigterm, callback="OnExceptionCheckpoint", at={"step2": {"1": ask_to_stop}})
    assert job.finish() == [143, 143], job.output
    assert (
        torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["global_step"] == stopped_at(job) == 3
    )
    assert job.has("handled")


def catch_the_stop_and_test(scenario, trainer):
    try:
        trainer.fit(Model(scenario))
    except SIGTERMException:
        assert trainer.received_sigterm
    linger()
    scenario.new_trainer().test(Model(scenario))


@slow
def test_a_stop_can_be_caught_and_another_can_follow(start):
    at = {
        "step2": {"0": ask_to_stop},
        "test0": {"0": wait_for_agreed_stop, "1": [partial(wait_for, "test0.0"), ask_to_stop]},
    }
    job = start(main=catch_the_stop_and_test, at=at)
    assert job.finish() == [143, 143], job.output
    assert job.output.count("stopping at step") == 4


@slow
def test_validation_of_unknown_and_uneven_length_is_finished_first(start):
    job = start(strategy=SAVE, uneven_validation=True, at={"validation5": {"1": ask_to_stop}})
    assert job.finish() == [143, 143], job.output
    assert stopped_at(job) == 6


@slow
def test_steps_that_take_long_are_waited_for(start):
    job = start(step_seconds=6, at={"step1": {"0": partial(kill, signal.SIGTERM)}})
    assert job.finish() == [143, 143], job.output
    assert stopped_at(job) == 2


def stop_early():
    current_trainer().should_stop = True


@slow
def test_a_decision_to_stop_early_survives(start, tmp_path):
    job = start(strategy=SAVE, at={"step2": {"all": [stop_early, ask_to_stop]}})
    assert job.finish() == [143, 143], job.output
    take_history(tmp_path)
    assert start(strategy=SAVE, ckpt_path="stop.ckpt").finish() == [0, 0]
    assert not [kind for history in take_history(tmp_path) for kind, _ in history if kind == "train"]


def fit_with_rate(scenario, trainer, rate):
    model = Model(scenario)
    model.hparams.rate = rate
    trainer.fit(model)


@slow
def test_a_requeued_job_whose_numbers_have_changed_is_warned(start):
    env = {"PATH": "", "SLURM_JOB_ID": 77, "SLURM_STEP_ID": os.getpid()}
    start(env=env, main=partial(fit_with_rate, rate=1), at={"step1": {"0": ask_to_requeue}}).finish()
    job = start(env=env | {"SLURM_RESTART_COUNT": 1}, main=partial(fit_with_rate, rate=2))
    assert job.finish() == [0, 0]
    assert job.output.count("rate was 1 and is 2") == 1


def test_one_process_alone(start, tmp_path):
    job = start(1, launcher="popen", strategy=SAVE, at={"step2": {"0": ask_to_stop}})
    assert job.finish() == [143]
    assert torch.load(tmp_path / "stop.ckpt", weights_only=True)["global_step"] == stopped_at(job, 1) == 3


@slow
@pytest.mark.parametrize(("seconds", "status"), [(12, 143), (-5, 0), (3600, 0)])
def test_slurms_end_time(start, tmp_path, seconds, status):
    env = {"SLURM_JOB_END_TIME": int(time.time()) + seconds, "PATH": ""}
    job = start(strategy=SAVE, env=env, **(ENDLESS if status else {}))
    assert job.finish() == [status] * 2, job.output
    assert (tmp_path / "stop.ckpt").exists() == ("time limit" in job.output) == bool(status)


def test_the_requeue_signal_runs_scontrol_once(start, tmp_path):
    job = start(env={"SLURM_JOB_ID": 77, "SLURM_STEP_ID": os.getpid()}, at={"step1": {"1": ask_to_requeue}})
    assert job.finish() == [143, 143], job.output
    assert (tmp_path / "scontrol.calls").read_text() == "requeue 77\n"


def test_the_requeue_signal_without_scontrol_and_the_next_attempt(start, tmp_path):
    env = {
        "PATH": "",
        "SLURM_JOB_ID": 77,
        "SLURM_JOB_NAME": "bash",
        "SLURM_NTASKS": 2,
        "SLURM_STEP_ID": os.getpid(),
    }
    start(env=env).finish()
    undisturbed = take_history(tmp_path)
    job = start(env=env, at={"step3": {"1": ask_to_requeue}})
    assert job.finish() == [143, 143]
    assert "Job 77 was not requeued (scontrol is not on the PATH)" in job.output
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another job's")
    assert start(env=env | {"SLURM_RESTART_COUNT": 1}).finish() == [0, 0]
    assert take_history(tmp_path) == undisturbed
    assert start(
        env=env | {"SLURM_RESTART_COUNT": 1, "SLURM_JOB_ID": 78, "SLURM_JOB_NAME": "x"}
    ).finish() == [0, 0]
    assert take_history(tmp_path) == undisturbed
