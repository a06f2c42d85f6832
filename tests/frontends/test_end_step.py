"""``end_step`` in hand-written loops."""

import atexit
import multiprocessing
import os
import signal
import threading
import time
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_distinit as distinit
from tests.ending.scenario import Model, Scenario
from tests.frontends.loop import STEPS, loop_command, take_steps
from tests.support import internals
from tests.support.actions import ask_to_stop, boom, idle, kill, mark, sleep, sys_exit, wait_for_agreed_stop
from tests.support.forked import attempt, bare_ranks, succeed, values
from tests.support.scripts import python

slow = pytest.mark.slow
ask_to_requeue = partial(ask_to_stop, signal.SIGUSR1)


def saved_steps(folder):
    return [torch.load(path)[0] for path in sorted(folder.glob("state.*"))]


def requeues(folder):
    calls = folder / "scontrol.calls"
    return calls.read_text().count("requeue") if calls.exists() else 0


@pytest.mark.parametrize(
    "front_end", ["plain", *(pytest.param(name, marks=slow) for name in ("accelerate", "fabric"))]
)
def test_a_loop_that_is_stopped_twice_ends_with_the_same_bits(start, tmp_path, front_end):
    job = start(command=loop_command(front_end, reports_steps=False))
    assert job.finish() == [0, 0], job.output
    expected = (tmp_path / "weights.0").read_text()
    (tmp_path / "weights.0").unlink()
    take_steps(tmp_path)

    job = start(command=loop_command(front_end, at={4: {1: ask_to_stop}}))
    assert job.finish() == [143, 143], job.output
    assert "stopping at call 4 of end_step(): rank 1 on" in job.output and "Traceback" not in job.output
    assert (saved_steps(tmp_path), requeues(tmp_path)) == ([4, 4], 0)

    job = start(command=loop_command(front_end, at={7: {0: ask_to_requeue}, "save": {"all": kill_softly}}))
    assert job.finish() == [143, 143], job.output
    assert (saved_steps(tmp_path), requeues(tmp_path)) == ([7, 7], 1)

    job = start(command=loop_command(front_end))
    assert job.finish() == [0, 0], job.output
    assert take_steps(tmp_path) == [list(range(1, STEPS + 1))] * 2
    assert (tmp_path / "weights.0").read_text() == expected


def kill_softly():
    kill(signal.SIGTERM)


def let_the_workers_work():
    sleep(0.5)


@pytest.mark.parametrize(
    "plan",
    [
        {"loader": {"num_workers": 2}},
        pytest.param({"loader": {"num_workers": 1}, "is_stateful": True}, marks=slow),
        pytest.param({"loader": {"num_workers": 1, "multiprocessing_context": "spawn"}}, marks=slow),
    ],
    ids=["fork", "torchdata", "spawn"],
)
def test_workers_that_started_before_the_first_step_survive_a_signal_to_every_process(start, tmp_path, plan):
    at = {5: {"all": [wait_for_agreed_stop, let_the_workers_work]}}
    job = start(command=loop_command(at=at, **plan))
    job.wait_for("5.0", "5.1")
    job.signal(signal.SIGTERM)
    assert job.finish() == [143, 143], job.output
    assert saved_steps(tmp_path) == [5, 5]
    assert "Traceback" not in job.output


@slow
def test_a_script_that_reports_no_step_dies_of_sigterm_and_so_do_its_workers(start):
    job = start(command=loop_command(reports_steps=False, at={3: {1: kill_softly}}))
    assert job.finish() == [1, -signal.SIGTERM], job.output

    plan = {"loader": {"num_workers": 1}, "at": {3: {"all": idle}}}
    job = start(ranks=1, command=loop_command(reports_steps=False, **plan))
    (rank,) = job.wait_for("3.0")
    job.signal(signal.SIGTERM, [process.pid for process in job.processes() if process.pid != rank])
    assert job.finish() == [1]
    assert "is killed by signal: Terminated" in job.output


class OwnProcess(multiprocessing.context.ForkProcess):
    pass


class OwnContext(multiprocessing.context.ForkContext):
    Process = OwnProcess


def is_in_own_process(_):
    return isinstance(multiprocessing.current_process(), OwnProcess)


def load_with_each_context():
    distinit.init("gloo")
    for context in (None, OwnContext()):
        loader = DataLoader([0], num_workers=1, collate_fn=is_in_own_process, multiprocessing_context=context)
        assert list(loader) == [context is not None]
        assert loader.multiprocessing_context is context


@pytest.mark.slow
def test_a_loader_keeps_its_own_context():
    succeed(load_with_each_context, [{}])


@slow
@pytest.mark.parametrize("method", ["popen", "fork"])
def test_ranks_that_fabric_has_started_stop_together(start, tmp_path, method):
    plan = {"devices": 2, "options": {"start_method": method}, "at": {3: {"all": wait_for_agreed_stop}}}
    job = start(launcher=[{}], command=loop_command("fabric", **plan))
    job.wait_for("3.0", "3.1")
    job.signal(signal.SIGTERM, job.pids)
    assert job.finish() == [143], job.output
    assert saved_steps(tmp_path) == [3, 3]


@slow
@pytest.mark.parametrize(
    "plan",
    [
        {"options": {"requeue_signal": "USR2"}},
        {"front_end": "accelerate", "options": {"requeue_signal": "USR2"}},
        {"front_end": "fabric", "plugin": {"requeue_signal": "USR2"}},
    ],
    ids=["plain", "accelerate", "fabric"],
)
def test_a_lone_rank_requeues_on_the_signal_of_its_choice(start, tmp_path, plan):
    job = start(ranks=1, command=loop_command(at={3: {0: partial(kill, signal.SIGUSR2)}}, **plan))
    assert job.finish() == [143], job.output
    assert (saved_steps(tmp_path), requeues(tmp_path)) == ([3], 1)


@slow
def test_with_requeueing_off_the_signal_is_not_ours(start):
    at = {3: {0: partial(kill, signal.SIGUSR1)}}
    job = start(ranks=1, command=loop_command(options={"auto_requeue": False}, at=at))
    assert job.finish() == [-signal.SIGUSR1], job.output


def set_time_limit():
    os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 6)


@slow
def test_it_saves_ahead_of_the_time_limit(start, tmp_path):
    job = start(command=loop_command(at={1: {"all": set_time_limit}, 2: {"all": wait_for_agreed_stop}}))
    assert job.finish() == [143, 143], job.output
    assert "time limit" in job.output and saved_steps(tmp_path) == [2, 2]


@slow
def test_a_save_that_raises_is_shown_and_the_job_is_not_requeued(start, tmp_path):
    job = start(command=loop_command(at={3: {0: ask_to_requeue}, "save": {1: boom}}))
    assert job.finish() == [1, 1], job.output
    assert "rank 1 on" in job.output and "raised ValueError: the user's own bug" in job.output
    assert requeues(tmp_path) == 0


@slow
def test_a_save_that_ends_with_sys_exit_has_saved_and_the_job_is_requeued(start, tmp_path):
    job = start(command=loop_command(at={3: {0: ask_to_requeue}, "saved": {0: partial(sys_exit, 0)}}))
    assert job.finish() == [143, 143], job.output
    assert (saved_steps(tmp_path), requeues(tmp_path)) == ([3, 3], 1)


@slow
def test_steps_reveal_a_stall_in_which_no_rank_waits_for_another(start):
    job = start(command=loop_command(options={"stall_timeout": 3}, at={3: {"all": idle}}))
    assert job.finish() == [1, 1], job.output
    assert "made no progress for 3 s" in job.output and "in idle" in job.output


@slow
def test_a_slow_save_is_no_stall(start, tmp_path):
    at = {3: {0: ask_to_stop}, "save": {0: partial(sleep, 6)}}
    job = start(command=loop_command(options={"stall_timeout": 3}, at=at))
    assert job.finish() == [143, 143], job.output


def work_after_the_last_line():
    threading.Thread(target=sleep, args=(5,)).start()
    atexit.register(sleep, 5)


@slow
def test_what_follows_the_last_line_is_no_stall_and_persistent_workers_end(start):
    plan = {"options": {"stall_timeout": 3}, "loader": {"num_workers": 1, "persistent_workers": True}}
    job = start(command=loop_command(at={"after": {"all": work_after_the_last_line}}, **plan))
    assert job.finish() == [0, 0], job.output


def count_collectives_and_restore_handlers():
    distinit.init("gloo")
    before, handler = internals.collectives_so_far(), signal.getsignal(signal.SIGTERM)
    for _ in range(100):
        distinit.end_step(on_stop=boom)
    assert signal.getsignal(signal.SIGTERM) is not handler
    count = internals.collectives_so_far() - before
    distinit.shutdown(synchronize=True)
    assert signal.getsignal(signal.SIGTERM) is handler
    return count


def test_it_runs_no_collective_and_shutdown_gives_the_signals_back():
    assert values(count_collectives_and_restore_handlers, bare_ranks(2)) == [0, 0]


def stop_twice_with_no_start():
    saves = []
    for number in range(2):
        distinit.end_step(on_stop=boom)
        kill_softly()
        with pytest.raises(SystemExit, match="143"):
            distinit.end_step(on_stop=partial(saves.append, number))
    return saves


def test_a_lone_process_needs_no_start_and_may_catch_the_exit():
    assert values(stop_twice_with_no_start, [{}]) == [[0, 1]]


def report_steps(**options):
    if options:
        distinit.init("gloo", **options)
    for _ in range(2):
        distinit.end_step(on_stop=boom)


def test_ranks_that_have_not_joined_are_told_how_to():
    for outcome in attempt(report_steps, bare_ranks(2)):
        assert outcome.error.startswith("LaunchError: end_step() can't reach the other ranks. First call")


def test_without_the_guard_it_says_once_that_it_has_no_effect():
    outcomes = succeed(partial(report_steps, failure_guard=False), bare_ranks(2))
    assert [outcome.output.count("end_step() has no effect") for outcome in outcomes] == [1, 0]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"on_stop=None is not a function"):
        distinit.end_step(on_stop=None)
    with pytest.raises(ValueError, match="requeue_signal='KILL' is not a signal"):
        distinit.init(requeue_signal="KILL")


def use_a_trainer_after_a_step(method):
    distinit.init("gloo")
    distinit.end_step(on_stop=boom)
    at = {"step2": {"1": ask_to_stop}} if method == "fit" else {"validation2": {"1": ask_to_stop}}
    scenario = Scenario(at=at, strategy={"preemption_checkpoint": "stop.ckpt"})
    getattr(scenario.new_trainer(), method)(Model(scenario))
    distinit.end_step(on_stop=lambda: mark(f"saved.{distinit.get_rank()}"))


@slow
@pytest.mark.parametrize(("method", "saved"), [("fit", {"stop.ckpt"}), ("validate", {"mark.saved.0"})])
def test_a_fit_saves_for_itself_and_an_evaluation_is_part_of_the_loop(start, tmp_path, method, saved):
    job = start(command=python(use_a_trainer_after_a_step, method))
    assert job.finish() == [143, 143], job.output
    assert {name for name in ("stop.ckpt", "mark.saved.0") if (tmp_path / name).exists()} == saved
