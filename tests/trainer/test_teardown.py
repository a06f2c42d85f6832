"""How real interpreters exit."""

import atexit
import os
import signal
import sys
import time
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_distinit import all_gather
from tests.support import internals
from tests.support.forked import bare_ranks
from tests.support.model import fit
from tests.support.processes import free_port, run, run_together
from tests.support.scripts import python


def add_exit_work():
    atexit.register(print, "the user's own exit work")


def exit_with_ctrl_c_and_a_fork():
    add_exit_work()
    destroy = dist.destroy_process_group

    def interrupted_destroy():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        destroy()
        print("destroyed")

    fit()
    fit()
    dist.destroy_process_group = interrupted_destroy
    if os.fork() == 0:
        atexit._run_exitfuncs()  # Not sys.exit(): gloo's own destructor hangs in a fork.
        os._exit(0)
    os.wait()
    print(f"script over {dist.is_initialized()}")


def test_the_group_is_destroyed_once_at_exit_despite_ctrl_c_and_forks(zygote):
    command = python(exit_with_ctrl_c_and_a_fork)
    for finished in run_together([(command, env) for env in bare_ranks(2)], zygote=zygote):
        assert finished.status == 0, finished.output
        assert finished.output.endswith("script over True\ndestroyed\nthe user's own exit work\n")
        assert finished.output.splitlines().count("destroyed") == 1


class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(4)


def exit_while_the_destroy_hangs(status):
    global slow
    add_exit_work()
    internals.set_seconds_to_destroy_the_group(1)
    fit()

    slow = SlowToFree()  # The destroy, a wait in C++, returns while Python is finalising.
    stuck = partial(dist.HashStore().wait, ["never"], timedelta(seconds=3))
    dist.destroy_process_group = stuck
    first = all_gather(os.getpid())[0]
    while dist.get_rank() and status and psutil.pid_exists(first):  # A failure would end the first rank too.
        time.sleep(0.05)
    sys.exit(status * dist.get_rank())


@pytest.mark.parametrize("status", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_a_destroy_that_hangs_changes_neither_the_status_nor_the_users_exit_work(zygote, status):
    command = python(exit_while_the_destroy_hangs, status)
    first, second = run_together([(command, env) for env in bare_ranks(2)], zygote=zygote)
    assert (first.status, second.status) == (0, status), first.output + second.output
    for finished in (first, second):
        assert "not destroyed in 1 s" in finished.output
        assert "without a word" not in finished.output
        assert "the user's own exit work" in finished.output


def fail_on_one_rank(failing):
    add_exit_work()

    class Fail(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_rank == failing:
                raise ValueError("the user's own bug")
            if trainer.global_rank == 1:
                time.sleep(600)

    fit({"devices": 2, "callbacks": [Fail()]})


@pytest.mark.parametrize("failing", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_error_ends_every_rank_with_the_users_traceback(zygote, failing):
    finished = run(python(fail_on_one_rank, failing), {"MASTER_PORT": free_port()}, timeout=90, zygote=zygote)
    assert finished.status != 0
    assert finished.output.count("raise ValueError(\"the user's own bug") == 1
