"""Jobs that look odd and are healthy. All must finish with status 0, and hear nothing of the guard."""

import ctypes
import io
import multiprocessing
import os
import pdb
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

import pytest

from tests.ending.scenario import Model, current_trainer
from tests.support.actions import boom, carry_on, hold_gil, idle, kill, os_exit, sleep, sys_exit, wait_for
from tests.support.internals import listening_ports, monitors_among

slow = pytest.mark.slow
STALL = {"stall_timeout": 3}
kept = []


def search_for_a_batch_size(scenario, trainer):
    for attempt in range(3):
        scenario.reached.discard("step1")
        scenario.at["step1"] = {"all": boom if attempt < 2 else carry_on}
        try:
            scenario.new_trainer().fit(Model(scenario))
        except ValueError:
            time.sleep(attempt * 6)


def run_several_times(scenario, trainer):
    trainer.fit(Model(scenario))
    trainer.test(Model(scenario))
    time.sleep(5 * trainer.global_rank)
    scenario.new_trainer().fit(Model(scenario))


def catch_and_work_on(scenario, trainer):
    try:
        trainer.fit(Model(scenario))
    except ValueError:
        time.sleep(7)


def use_forks():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    child = multiprocessing.get_context("fork").Process(target=os._exit, args=(7,))
    child.start()
    child.join()
    with suppress(ChildProcessError):
        os.wait()


def fork_in_c():
    """As a library does whose exec fails. The child keeps the rank's exit handlers and sockets."""
    libc = ctypes.PyDLL(None)
    # Unlike a library's child, ours runs a line of Python, and would hand the GIL to a thread that it lacks.
    sys.setswitchinterval(100)
    time.sleep(0.05)
    for _ in range(2):
        if (child := libc.fork()) == 0:
            libc.exit(127)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 127


def terminate_new_forks():
    for _ in range(10):
        if not (pid := os.fork()):
            time.sleep(10)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        assert os.waitpid(pid, 0)[1] == signal.SIGTERM
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


class SlowTypist(io.StringIO):
    def readline(self):
        time.sleep(6)
        return "continue\n"


def sit_in_a_debugger():
    pdb.Pdb(stdin=SlowTypist(), stdout=io.StringIO()).set_trace()
    carry_on()


def show_an_exception():
    try:
        boom()
    except ValueError:
        sys.excepthook(*sys.exc_info())


def catch_ctrl_c():
    try:
        kill(signal.SIGINT)
        idle()
    except KeyboardInterrupt:
        time.sleep(4)


def pickle_the_trainer():
    loop = pickle.loads(pickle.dumps(current_trainer())).fit_loop
    assert loop.on_advance_end.args == (loop, "on_advance_end")


def leave_a_loader_running():
    kept.append(iter(current_trainer().train_dataloader))


def stop_early():
    current_trainer().should_stop = True


def become_another_program():
    os.execlp("sleep", "sleep", "1")


CASES = {
    "plain": {},
    "rank 1 works on": {
        "at": {"after": {"1": [partial(wait_for, "end.0"), partial(sleep, 9)]}},
        "strategy": STALL,
    },
    "rank 0 works on": {"at": {"after": {"0": [partial(wait_for, "end.1"), partial(sleep, 9)]}}},
    "Lightning's child works on": {"launcher": "popen", "at": {"after": {"1": partial(sleep, 7)}}},
    "batch-size search": {"main": search_for_a_batch_size, "callback": "OnExceptionCheckpoint"},
    "one rank catches its own": {"main": catch_and_work_on, "at": {"on_train_end": {"1": boom}}},
    "an exception is only shown": {"at": {"step1": {"1": show_an_exception}}},
    "Ctrl-C is caught": {"at": {"step1": {"1": catch_ctrl_c}}},
    "several runs and a pause": {"main": run_several_times, "strategy": STALL},
    "GIL held": {"at": {"step1": {"0": partial(hold_gil, 20)}}},
    "slow checkpoint": {
        "callback": "every_epoch",
        "save_seconds": 6,
        "strategy": STALL,
        "trainer": {"max_epochs": 1},
    },
    "late rank": {"at": {"before": {"1": partial(sleep, 5)}}, "strategy": STALL},
    "forks": {"at": {"step1": {"all": use_forks}}},
    "a fork is terminated at once": {"at": {"step1": {"all": terminate_new_forks}}},
    "workers": {"loader": {"num_workers": 2, "persistent_workers": True}},
    "a loader left running": {
        "loader": {"num_workers": 1},
        "at": {"step1": {"all": leave_a_loader_running}},
    },
    "sys.exit(0)": {
        "at": {
            "on_train_end": {"1": partial(sys_exit, 0)},
            "after": {"0": [partial(sleep, 2), partial(sys_exit, 0)]},
        }
    },
    "os._exit(0)": {"at": {"after": {"0": partial(os_exit, 0), "1": partial(sleep, 3)}}},
    "exec": {"at": {"after": {"0": become_another_program, "1": partial(sleep, 3)}}},
    "early stopping": {"at": {"step2": {"all": stop_early}}},
    "slow steps": {"step_seconds": 1, "strategy": STALL, "samples": 16, "trainer": {"max_epochs": 1}},
    "debugger": {"at": {"step1": {"1": sit_in_a_debugger}}, "strategy": STALL},
    "the Trainer is pickled": {"at": {"step1": {"all": pickle_the_trainer}}},
    "a fork in C exits": {"at": {"step1": {"all": fork_in_c}}},
    "forked ranks": {"launcher": "fork"},
}
QUICK = (
    "plain",
    "forks",
    "a fork in C exits",
    "a fork is terminated at once",
    "workers",
    "sys.exit(0)",
    "os._exit(0)",
    "early stopping",
    "an exception is only shown",
)


def assert_healthy(job):
    assert set(job.finish()) == {0}, job.output
    assert "ending the job" not in job.output
    assert "guard" not in job.output


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in CASES])
def test_no_alarm(start, name):
    assert_healthy(start(**CASES[name]))


@slow
def test_clean_exits_in_a_loop(start):
    for _ in range(8):
        assert_healthy(start(3, trainer={"max_epochs": 1}))


def fail_in_the_first_attempt():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        boom()


@slow
def test_torchruns_next_attempt(start):
    job = start(
        launcher="torchrun", torchrun=["--max-restarts=1"], at={"step1": {"1": fail_in_the_first_attempt}}
    )
    assert job.finish() == [0], job.output
    assert job.has("end.0") and job.has("end.1")


def test_strangers_on_the_coordinators_port_neither_end_nor_stall_the_job(start):
    job = start(at={"step1": {"all": partial(wait_for, "go")}})
    job.wait_for("step1.0", "step1.1")
    address = ("127.0.0.1", *listening_ports(monitors_among(job.processes())[0]))
    silent = [socket.create_connection(address) for _ in range(200)]
    for garbage in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"\xff" * 5000,
        b"[" * 60_000 + b"\n",
        b'{"type": "Hello", "rank": 5, "host": "", "secret": "\\ud800"}\n'
        b'{"type": "Failed", "cause": "x", "status": 1}\n',
        b'{"type": "Hello", "host": "", "rank": [], "secret": null}\n',
    ):
        with socket.create_connection(address) as stranger:
            stranger.sendall(garbage)
    job.pause(0.5)
    assert len(monitors_among(job.processes())) == 3
    (job.folder / "mark.go").touch()
    assert_healthy(job)
    for stranger in silent:
        stranger.close()


@slow
@pytest.mark.parametrize("helper", [0, 1, 2])
def test_a_helper_that_dies_alone_costs_a_warning(start, helper):
    job = start(at={"step1": {"all": partial(wait_for, "go")}})
    job.wait_for("step1.0", "step1.1")
    job.signal(signal.SIGKILL, [monitors_among(job.processes())[helper].pid])
    job.wait_for_output("process has died")
    job.pause(2)  # Time for a false alarm.
    (job.folder / "mark.go").touch()
    assert job.finish() == [0, 0], job.output
    assert "process has died. Training goes on" in job.output


@slow
@pytest.mark.parametrize("with_monitors", [True, False])
def test_a_suspended_job_has_not_stalled(start, with_monitors):
    job = start(strategy=STALL, step_seconds=0.2)
    job.wait_for_history()
    job.signal(signal.SIGSTOP, None if with_monitors else job.pids)
    job.pause(6)
    job.signal(signal.SIGCONT)
    assert_healthy(job)
