"""A signal never costs a project the handler, the time or the checkpoint that stock would give it."""

import fcntl
import os
import signal
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests.ending.job import take_history
from tests.ending.scenario import Model, current_trainer
from tests.support.actions import ask_to_stop, boom, hold_gil, idle, kill, mark, sleep, wait_for
from tests.support.model import Witness, loader, make_trainer

SAVE = {"preemption_checkpoint": "stop.ckpt"}


def take_sigterm_over():
    signal.signal(signal.SIGTERM, lambda *_: setattr(current_trainer(), "should_stop", True))


def assert_sigterm_is_plain():
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_handler_that_is_set_during_fit_owns_the_signal_until_fit_ends(start):
    time_for_a_false_stop = partial(sleep, 1)
    at = {"step1": {"all": [take_sigterm_over, partial(kill, signal.SIGTERM), time_for_a_false_stop]}}
    job = start(at=at | {"after": {"all": assert_sigterm_is_plain}})
    assert job.finish() == [0, 0], job.output
    assert "stopping" not in job.output


def fit_with_an_own_saver(scenario, trainer):
    trainer.callbacks.append(LambdaCallback(on_exception=lambda *_: trainer.save_checkpoint("own.ckpt")))
    trainer.fit(Model(scenario))


@pytest.mark.slow
@pytest.mark.parametrize(("work", "notices"), [(partial(sleep, 35), 1), (partial(hold_gil, 8), 0)])
def test_a_rank_that_is_still_working_gets_its_time(start, tmp_path, work, notices):
    at = {"step2": {"0": work, "1": [partial(wait_for, "step2.0"), partial(kill, signal.SIGTERM)]}}
    job = start(main=fit_with_an_own_saver, at=at)
    assert job.finish(90) == [143, 143], job.output
    assert (tmp_path / "own.ckpt").exists()
    assert job.output.count("still waiting for rank 0") == notices


def test_an_own_saver_loses_no_accumulated_gradient(start, tmp_path):
    job = start(
        main=fit_with_an_own_saver, trainer={"accumulate_grad_batches": 3}, at={"step0": {"0": ask_to_stop}}
    )
    assert job.finish() == [143, 143], job.output
    assert [len(history) for history in take_history(tmp_path)] == [3, 3]
    assert torch.load(tmp_path / "own.ckpt", weights_only=True)["global_step"] == 1


def break_the_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)


def fill_the_pipe():
    _, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    os.dup2(writer, 2)


def fill_the_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)


@pytest.mark.parametrize(
    "spoil",
    [break_the_pipe, *(pytest.param(one, marks=pytest.mark.slow) for one in (fill_the_pipe, fill_the_disk))],
)
def test_output_that_cannot_be_written_does_not_prevent_the_save(start, tmp_path, spoil):
    job = start(strategy=SAVE, at={"step2": {"all": [spoil, ask_to_stop]}})
    assert job.finish() == [143, 143], job.output
    assert torch.load(tmp_path / "stop.ckpt", weights_only=True)["global_step"] == 3


class Probe(Witness):
    def on_train_start(self):
        if self.is_signalled and self.global_rank == 1:
            ask_to_stop()


def fit_a_probe(is_signalled):
    probe = Probe()
    probe.is_signalled = is_signalled
    make_trainer().fit(probe, loader())
    assert probe.record


@pytest.mark.parametrize(
    ("at", "step"),
    [
        ({"step1": {"all": partial(fit_a_probe, False)}, "step3": {"1": ask_to_stop}}, 4),
        ({"step1": {"all": partial(fit_a_probe, True)}}, 2),
    ],
    ids=["after it", "inside it"],
)
def test_with_a_trainer_in_a_hook_the_outer_one_stops_and_saves(start, tmp_path, at, step):
    job = start(strategy=SAVE, at=at)
    assert job.finish() == [143, 143], job.output
    checkpoint = torch.load(tmp_path / "stop.ckpt", weights_only=True)
    assert (checkpoint["global_step"], len(checkpoint["lr_schedulers"])) == (step, 2)


def become_interactive():
    sys.ps1 = ">>> "


def fit_and_return_to_the_prompt(scenario, trainer):
    become_interactive()
    with suppress(SystemExit, KeyboardInterrupt):
        trainer.fit(Model(scenario))
    mark("prompt")


@pytest.mark.slow
@pytest.mark.parametrize("stall_timeout", [2, 600])
def test_an_interactive_interpreter_is_never_killed(start, stall_timeout):
    """Neither for a stall, nor for Ctrl-C during a long native call."""
    action = idle if stall_timeout == 2 else partial(hold_gil, 8)
    plan = {"strategy": {"stall_timeout": stall_timeout}, "at": {"step1": {"0": action}}}
    job = start(1, launcher="popen", main=fit_and_return_to_the_prompt, **plan)
    if stall_timeout == 600:
        job.signal(signal.SIGINT, job.wait_for("step1.0"))
    assert job.finish() == [0], job.output
    assert job.has("prompt")
    assert ("fell behind" in job.output) == (stall_timeout == 2)


def fail_and_fit_again(scenario, trainer):
    with suppress(ValueError):
        trainer.fit(Model(scenario))
    assert_sigterm_is_plain()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    scenario.new_trainer().fit(Model(scenario))


def test_a_fit_that_raises_leaves_no_handler_behind(start):
    job = start(main=fail_and_fit_again, at={"step1": {"all": boom}, "step3": {"0": ask_to_stop}})
    assert job.finish() == [143, 143], job.output


def add_a_handler():
    earlier = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: (mark("handled"), earlier(*arguments)))


def set_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: mark("handled"))


@pytest.mark.slow
@pytest.mark.parametrize("action", [set_a_handler, add_a_handler])
def test_a_handler_that_is_set_in_setup_runs_beside_ours(start, tmp_path, action):
    job = start(strategy=SAVE, at={"setup": {"all": action}, "step2": {"1": ask_to_stop}})
    assert job.finish() == [143, 143], job.output
    assert job.has("handled") and (tmp_path / "stop.ckpt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("action", [ask_to_stop, boom])
def test_forked_ranks_with_workers_exit(start, action):
    job = start(launcher="fork", loader={"num_workers": 1}, at={"step2": {"all": action}})
    assert job.finish() == [1 if action is boom else 143], job.output


def save_late_or_exit_with_an_error(scenario, trainer):
    def save(*_):
        if trainer.is_global_zero:
            wait_for("exits")
            sleep(2)
            trainer.save_checkpoint("own.ckpt")
        else:
            mark("exits")
            sys.exit(3)

    trainer.callbacks.append(LambdaCallback(on_exception=save))
    trainer.fit(Model(scenario))


@pytest.mark.slow
def test_a_rank_that_has_stopped_may_save_though_another_then_fails(start, tmp_path):
    job = start(main=save_late_or_exit_with_an_error, at={"step2": {"0": ask_to_stop}})
    assert job.finish() == [143, 3], job.output
    assert (tmp_path / "own.ckpt").exists()


class SignalledProbe(Witness):
    def on_train_start(self):
        kill(signal.SIGTERM)


def fit_a_stock_probe():
    make_trainer("auto", devices=1, plugins=[]).fit(SignalledProbe(), loader())


@pytest.mark.slow
def test_sigterm_in_a_stock_trainer_in_a_hook_is_no_success(start):
    job = start(1, launcher="popen", at={"step1": {"0": fit_a_stock_probe}})
    assert job.finish() == [143], job.output
