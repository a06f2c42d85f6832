"""Whoever fails, however and whenever: every process ends, and every survivor says why."""

import atexit
import fcntl
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.ending.scenario import Model
from tests.support.actions import (
    ask_to_stop,
    barrier,
    boom,
    carry_on,
    hold_gil,
    idle,
    kill,
    kill_a_worker,
    linger,
    mark,
    os_exit,
    segfault,
    sleep,
    sys_exit,
    wait_for,
)
from tests.support.internals import drop_the_record_of_collectives, is_monitor, set_deadline

BUG = "raised ValueError: the user's own bug"
HOW = {
    "exception": (boom, BUG),
    "sys.exit": (partial(sys_exit, 3), "exited with status 3"),
    "os._exit": (partial(os_exit, 4), "exited with status 4"),
    "SIGKILL": (kill, ".*SIGKILL"),
    "segfault": (segfault, ".*Segmentation fault"),
    "thread": ([linger, boom], BUG),
}
PEERS = {"collective": None, "asleep": idle, "GIL": hold_gil}
PLACES = ["setup", "step2", "backward", "validation1", "on_train_end", "after"]


def matrix():
    """Every pair of how and when, with who fails and what the peers do in rotation."""
    for row, how in enumerate(HOW):
        for column, place in enumerate(PLACES):
            marks = () if row == column else pytest.mark.slow
            yield pytest.param(
                how, place, (row + column // 3) % 2, list(PEERS)[(row + 2 * column) % 3], marks=marks
            )


def at(place, rank, action, peers):
    """Peers that are to wait in a collective need one after them."""
    peer = PEERS[peers] or (barrier if place in ("on_train_end", "after") else carry_on)
    once_the_peer_waits = [partial(wait_for, f"{place}.{1 - rank}"), partial(sleep, 0.2)]
    return {place: {str(rank): [once_the_peer_waits, action], "others": peer}}


def fail_after_rank_0s_last_line(seconds):
    return [partial(wait_for, "end.0"), partial(sleep, seconds), boom]


def assert_all_name(job, ranks, culprit, cause):
    culprit = f"rank {culprit} on {os.uname().nodename}"
    for rank in ranks:
        line = rf"\[rank {rank}\] lightning-distinit: ending the job: {culprit} {cause}"
        assert len(re.findall(line, job.output)) == 1, job.output
    assert "by peer" not in job.output, job.output


@pytest.mark.parametrize(("how", "place", "rank", "peers"), list(matrix()))
def test_under_a_launcher_that_kills_nobody(start, how, place, rank, peers):
    action, cause = HOW[how]
    job = start(at=at(place, rank, action, peers))
    assert 0 not in job.finish(), job.output
    assert_all_name(job, [0, 1], rank, cause)
    assert job.output.count("Traceback") == (cause == BUG), job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "how", "place", "rank", "peers"),
    [
        ("popen", "exception", "step2", 0, "GIL"),
        ("popen", "SIGKILL", "backward", 0, "collective"),
        ("popen", "sys.exit", "after", 0, "asleep"),
        ("popen", "segfault", "validation1", 1, "GIL"),
        ("torchrun", "exception", "step2", 1, "GIL"),
        ("torchrun", "os._exit", "on_train_end", 0, "collective"),
        ("fork", "exception", "step2", 1, "collective"),
        ("spawn", "exception", "step2", 0, "asleep"),
    ],
)
def test_under_other_launchers(start, launcher, how, place, rank, peers):
    action, cause = HOW[how]
    job = start(launcher=launcher, at=at(place, rank, action, peers))
    assert job.finish() != [0], job.output
    is_caught = launcher in ("fork", "spawn")  # By multiprocessing, which hands it to the parent.
    told = cause.replace("raised", "exited with status 1 after") if is_caught else cause
    assert_all_name(job, [1 - rank], rank, told)
    assert job.output.count("in boom") == (cause == BUG), job.output


@pytest.mark.slow
def test_lightnings_first_rank_does_not_report_success_before_the_others_have_finished(start):
    job = start(launcher="popen", at={"after": {"1": fail_after_rank_0s_last_line(2)}})
    assert job.finish() != [0], job.output


@pytest.mark.slow
def test_the_others_are_still_guarded_after_rank_0_has_left(start):
    job = start(3, at={"after": {"1": fail_after_rank_0s_last_line(3), "2": idle}})
    assert job.finish() == [0, 1, 1], job.output
    assert_all_name(job, [2], 1, BUG)


def test_an_error_on_all_ranks_is_shown_once(start):
    job = start(3, at={"step2": {"all": boom}})
    assert job.finish() == [1, 1, 1]
    assert job.output.count("Traceback") == 1, job.output
    assert job.output.count(BUG) == 3


@pytest.mark.parametrize(
    "callback", ["OnExceptionCheckpoint", pytest.param("save_on_exception", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_callback_that_saves_hides_no_error_and_saves_nothing_broken(start, tmp_path, callback, rank):
    job = start(callback=callback, at=at("step2", rank, boom, "collective"))
    assert job.finish() == [1, 1], job.output
    assert_all_name(job, [0, 1], rank, BUG)
    assert (tmp_path / "on_exception.ckpt").exists() == (rank == 0)


def wait_in_a_collective(scenario):
    barrier()


def exit_with_a_thread_alive(scenario):
    linger()
    sys_exit(1)


def fit_again(scenario):
    scenario.new_trainer().fit(Model(scenario))


def fit_and_catch(scenario, trainer, then):
    try:
        trainer.fit(Model(scenario))
    except ValueError:
        then(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("then", [wait_in_a_collective, exit_with_a_thread_alive, fit_again])
def test_an_exception_that_is_caught_while_a_peer_waits_for_ever(start, then):
    main = partial(fit_and_catch, then=then)
    job = start(main=main, at=at("step2", 1, boom, "collective"))
    assert 0 not in job.finish(), job.output
    assert BUG in job.output


def make_the_handler_block():
    OnExceptionCheckpoint.on_exception = lambda *_: barrier()


@pytest.mark.slow
def test_a_handler_that_blocks_in_its_own_collective_hides_no_error(start):
    job = start(
        first=make_the_handler_block, callback="OnExceptionCheckpoint", at=at("step2", 1, boom, "asleep")
    )
    assert job.finish() == [1, 1], job.output
    assert_all_name(job, [0, 1], 1, BUG)
    assert job.output.count("in boom") == 1


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (kill, ".*SIGKILL"),
        pytest.param(kill_a_worker, "raised RuntimeError: DataLoader worker", marks=pytest.mark.slow),
        pytest.param(boom, BUG, marks=pytest.mark.slow),
    ],
)
def test_loader_workers_that_are_stuck_in_a_read_end_too(start, action, cause):
    job = start(loader={"num_workers": 3}, stuck_from=2, at=at("step1", 1, action, "asleep"))
    assert 0 not in job.finish()
    assert_all_name(job, [0], 1, cause)


def start_a_helper():
    subprocess.Popen(["sleep", "600"])


@pytest.mark.slow
def test_a_ranks_other_helpers_end_too(start):
    job = start(at={"setup": {"all": start_a_helper}, **at("validation1", 0, kill, "asleep")})
    assert 0 not in job.finish()


@pytest.mark.parametrize(
    ("times", "peers"),
    [
        (1, "collective"),
        pytest.param(2, "asleep", marks=pytest.mark.slow),
        pytest.param(1, "GIL", marks=pytest.mark.slow),
    ],
)
def test_ctrl_c(start, times, peers):
    job = start(at=at("step2", 1, hold_gil if peers == "GIL" else idle, peers))
    job.wait_for("step2.0", "step2.1")
    job.pause(0.5)
    for _ in range(times):
        job.signal(signal.SIGINT)
        job.pause(0.05)
    assert 0 not in job.finish()
    named = re.findall("ending the job: rank . on .*(KeyboardInterrupt|Ctrl-C|SIGINT)", job.output)
    assert len(named) == 2, job.output


@pytest.mark.slow
def test_sigterm_ends_ranks_that_wait_in_different_collectives(start):
    """Even without the record of collectives that would prove the deadlock at once."""
    job = start(at={"step2": {"0": barrier, "1": carry_on}}, first=drop_the_record_of_collectives)
    _, second = job.wait_for("step2.0", "step2.1")
    job.signal(signal.SIGTERM, [second])
    assert job.finish(90) == [143, 143], job.output
    assert_all_name(job, [0, 1], 1, "received SIGTERM, but the ranks can't stop")


@pytest.mark.parametrize("is_told", [False, True])
def test_sigkill_is_blamed_on_memory_only_if_no_sigterm_came_first(start, is_told):
    job = start(
        at={"step2": {"0": idle, "1": [partial(wait_for, "step2.0"), *[ask_to_stop] * is_told, kill]}}
    )
    assert 0 not in job.finish()
    assert_all_name(job, [0], 1, ".*SIGKILL")
    assert ("after the job was told to stop" in job.output) == is_told, job.output
    assert not (is_told and "memory" in job.output)


def upload_slowly():
    time.sleep(7)
    mark("uploaded")


def upload_at_exit():
    atexit.register(upload_slowly)


def upload_in_a_thread():
    threading.Thread(target=upload_slowly).start()


def upload_in_the_exception_hook():
    OnExceptionCheckpoint.on_exception = lambda *_: upload_slowly()


def upload_while_holding_the_gil():
    OnExceptionCheckpoint.on_exception = lambda *_: (hold_gil(12), mark("uploaded"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "prepare",
    [upload_at_exit, upload_in_a_thread, upload_in_the_exception_hook, upload_while_holding_the_gil],
)
def test_the_failing_rank_finishes_its_work_and_the_other_does_not_wait(start, prepare):
    job = start(callback="OnExceptionCheckpoint", at=at("step2", 1, [prepare, boom], "collective"))
    assert job.finish() == [1, 1], job.output
    assert job.has("uploaded")
    assert_all_name(job, [0, 1], 1, BUG)
    assert job.output.count("in boom") == 1, job.output


def wait_at_exit():
    atexit.register(lambda: (wait_for("go"), mark("uploaded")))


def test_the_other_ranks_are_released_before_the_failing_rank_has_finished(start):
    job = start(at=at("step2", 1, [wait_at_exit, boom], "asleep"))
    job.wait_for_exit(0)
    (job.folder / "mark.go").touch()
    assert job.finish() == [1, 1], job.output
    assert job.has("uploaded")


@pytest.mark.slow
def test_exit_work_that_never_ends_has_a_limit(start):
    job = start(at=at("step2", 1, [partial(set_deadline, "EXIT_WORK", 2), wait_at_exit, boom], "asleep"))
    assert job.finish() == [1, 1], job.output


def lose_a_bucket():
    raise RuntimeError("read failed in gloo/transport/tcp/pair.cc:1: [Errno 104] Connection reset by peer")


def test_an_error_that_only_sounds_like_a_broken_collective_is_saved(start, tmp_path):
    job = start(callback="OnExceptionCheckpoint", at={"step2": {"all": lose_a_bucket}})
    assert job.finish() == [1, 1], job.output
    assert (tmp_path / "on_exception.ckpt").exists()


def catch_and_look_for_the_checkpoint(scenario, trainer):
    with suppress(ValueError):
        trainer.fit(Model(scenario))
    assert Path("on_exception.ckpt").exists()


@pytest.mark.slow
def test_ranks_that_raise_seconds_apart_all_find_the_checkpoint(start):
    at = {"step2": {"0": [partial(wait_for, "step2.1"), partial(sleep, 8), boom], "1": boom}}
    job = start(callback="OnExceptionCheckpoint", main=catch_and_look_for_the_checkpoint, at=at)
    assert job.finish() == [0, 0], job.output


def start_a_detached_uploader():
    script = "until test -e mark.go; do sleep 0.05; done; touch mark.uploaded"
    subprocess.Popen(["sh", "-c", script], start_new_session=True)


def test_a_detached_process_outlives_a_failed_job(start):
    job = start(at={"after": {"0": [start_a_detached_uploader, partial(sys_exit, 3)], "1": idle}})
    job.wait_for("after.0")
    job.wait_until(lambda: not any(map(is_monitor, job.processes())), "the monitors remain")
    (job.folder / "mark.go").touch()
    assert job.finish() == [3, 1], job.output
    assert job.has("uploaded")


def test_a_survivors_logger_is_flushed(start, tmp_path):
    job = start(logger=True, at=at("step3", 1, kill, "asleep"))
    job.finish()
    assert len((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()) == 1 + 3


def be_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)  # It is woken for its stack, and may get this far.


@pytest.mark.parametrize(
    ("rank", "action", "state", "frame"),
    [
        (1, idle, "running", ("actions", "idle")),
        pytest.param(0, hold_gil, "holding the GIL", ("actions", "hold_gil"), marks=pytest.mark.slow),
        pytest.param(0, be_stopped, "stopped", ("test_failures", "be_stopped"), marks=pytest.mark.slow),
    ],
)
def test_a_stall_names_the_rank_that_fell_behind(start, rank, action, state, frame):
    job = start(3, strategy={"stall_timeout": 3}, at={"step2": {str(rank): action}})
    assert 0 not in job.finish()
    assert_all_name(job, [0, 1, 2], rank, "fell behind.* 3 s")
    file, function = frame
    assert re.search(rf"\n  rank {rank} on \S+ +{state} +{file}.py:\d+ in {function}", job.output), job.output


@pytest.mark.slow
def test_a_long_step_and_one_that_holds_the_gil_do_not_add_up_to_a_stall(start):
    long_steps = {"step1": {"all": partial(sleep, 6)}, "step2": {"all": partial(hold_gil, 6)}}
    job = start(strategy={"stall_timeout": 10}, at=long_steps)
    assert job.finish() == [0, 0], job.output


@pytest.mark.slow
def test_the_guard_can_be_switched_off(start):
    job = start(strategy={"failure_guard": False}, at={"step2": {"1": boom, "0": partial(wait_for, "go")}})
    job.wait_for("step2.0", "step2.1")
    assert len(job.processes()) <= 2
    (job.folder / "mark.go").touch()
    assert job.finish() == [1, 1]
    assert "ending the job" not in job.output


def catch_and_go_on(scenario, trainer):
    with suppress(ValueError):
        trainer.fit(Model(scenario))
    barrier()


@pytest.mark.slow
def test_an_exception_that_the_job_has_put_behind_it_buys_no_time(start):
    job = start(main=catch_and_go_on, at={"step1": {"all": boom}, **at("after", 1, kill, "asleep")})
    assert job.finish() == [1, -signal.SIGKILL], job.output


def clean_up_after_asking_for_the_rank(scenario, trainer):
    try:
        trainer.fit(Model(scenario))
    finally:
        deadline = time.monotonic() + 8
        while time.monotonic() < deadline:
            dist.get_rank()
        mark("cleaned")


@pytest.mark.slow
def test_a_call_of_torch_distributed_that_returns_is_no_stuck_collective(start):
    job = start(main=clean_up_after_asking_for_the_rank, at=at("step2", 1, boom, "collective"))
    assert job.finish() == [1, 1], job.output
    assert job.has("cleaned")


def block_standard_output():
    _, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    sys.stdout = os.fdopen(writer, "w")
    print("This stays in the buffer.")


@pytest.mark.slow
def test_output_that_nobody_reads_does_not_keep_a_failed_job_alive(start):
    job = start(at={"step1": {"0": block_standard_output}, **at("step2", 1, kill, "asleep")})
    assert 0 not in job.finish()
