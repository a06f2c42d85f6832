"""A wait that proves nothing ends nothing. It is reported after a minute, or when a signal comes."""

import re
import signal
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import lightning_distinit
from tests.ending.test_healthy import assert_healthy
from tests.frontends.loop import loop_command
from tests.support import internals
from tests.support.actions import barrier, idle, kill, mark, sleep, wait_for
from tests.support.scripts import python

pytestmark = pytest.mark.slow
#: Well over the time in which a deadlock is ended.
PAUSE = 5


def subgroups():
    """Ranks 0 and 1 wait in one group and rank 2 in another, until a thread of rank 1 comes."""
    rank, first, second = dist.get_rank(), dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 1:
        threading.Timer(PAUSE, dist.all_reduce, [torch.ones(1)], {"group": second}).start()
        dist.recv(torch.ones(1), 2)
    if rank == 2:
        dist.all_reduce(torch.ones(1), group=second)
        dist.send(torch.ones(1), 1)
    else:
        dist.barrier(first)


def another_thread():
    """All main threads wait, in different calls. Rank 0's part of the collective comes from a thread."""
    if (rank := dist.get_rank()) == 0:
        timer = threading.Timer(PAUSE, dist.all_reduce, [torch.ones(1)])
        timer.start()
        dist.recv(torch.ones(1), 1)
        timer.join()
    else:
        dist.all_reduce(torch.ones(1))
    if rank == 1:
        dist.send(torch.ones(1), 0)


def asynchronous():
    """Rank 0 is in a barrier while the others are still in the collective before it."""
    if dist.get_rank() == 2:
        sleep(PAUSE)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if dist.get_rank():
        work.wait()
    dist.barrier()


def join():
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    with Join([model]):
        for step in range(1 + dist.get_rank()):
            sleep(PAUSE * (step == 2))
            model(torch.ones(1)).sum().backward()


def two_go_on_alone():
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 1:
        threading.Timer(PAUSE, dist.send, [torch.ones(1), 2, pair]).start()
    elif dist.get_rank() == 2:
        dist.recv(torch.ones(1), 1, pair)


def wait_in_every_way():
    lightning_distinit.init("gloo")
    for wait in (subgroups, another_thread, asynchronous, join, two_go_on_alone):
        wait()


def test_waits_that_look_like_a_deadlock_end_nothing(start):
    job = start(3, command=python(wait_in_every_way))
    assert job.finish(90) == [0, 0, 0], job.output
    assert "[rank" not in job.output


def collect_results():
    """Neither a step nor any record counts these messages."""
    lightning_distinit.init("gloo")
    pair = dist.new_group([0, 1])
    for _ in range(10):
        if dist.get_rank():
            dist.recv(torch.ones(1), 0, pair)
            assert not internals.counts_as_waiting()
        else:
            sleep(PAUSE / 10)
            dist.send(torch.ones(1), 1, pair)


def test_a_rank_that_keeps_receiving_is_not_stalled(start):
    assert_healthy(start(command=python(collect_results)))


def hold_gil_in_one_system_call():
    """A signal to this thread would cut the call short."""
    import ctypes

    assert ctypes.PyDLL(None).sleep(64) == 0


def stop_self():
    kill(signal.SIGSTOP)


def load_slowly():
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield wait_for("go")

    list(torch.utils.data.DataLoader(Slow(), batch_size=None))


def test_after_a_minute_each_late_rank_is_described_and_the_job_then_finishes(start, tmp_path):
    late = {"0": partial(wait_for, "go"), "1": load_slowly, "2": hold_gil_in_one_system_call, "3": stop_self}
    job = start(5, at={"step2": late}, samples=40, strategy={"report_file": "outcome.json"})
    (stopped,) = job.wait_for("step2.3")
    job.pause(30)
    assert "[rank" not in job.output
    job.wait_for_output("The stack of rank")
    job.signal(signal.SIGCONT, [stopped])
    (tmp_path / "mark.go").touch()
    assert_healthy(job)
    expected = [
        r"rank 4 has waited 60 s for ranks 0-3 at step 2\. The job is left running\.",
        r"rank 2 on \S+ +holding the GIL +test_stalls.py:\d+ in hold_gil_in_one_system_call: assert",
        r"rank 3 on \S+ +stopped\n",
        r"rank 0 on \S+ +running +actions.py:\d+ in wait_for: ",
        r"rank 1 on \S+ +in the data loader +actions.py:\d+ in wait_for: ",
        r"rank 4 on \S+ +\S+ +scenario.py:\d+ in fit_once: .* \(gradients\)",
        r"the job is moving again, after \d+ s",
    ]
    assert re.search(".*".join(expected), job.output, re.DOTALL), job.output
    assert "hold_gil_in_one_system_call" in (tmp_path / "outcome.json").read_text()


def wait_for_a_message():
    dist.irecv(torch.ones(1), 1).wait()


def be_late():
    sleep(8)
    mark("late")
    idle()


@pytest.mark.parametrize(
    ("number", "plan"),
    [
        (signal.SIGTERM, {"at": {"step2": {"1": be_late}}}),
        (signal.SIGINT, {"at": {"step2": {"1": be_late}}}),
        (signal.SIGTERM, {"command": loop_command(at={3: {1: be_late}}, reports_steps=False)}),
        (signal.SIGINT, {"command": loop_command(at={3: {1: be_late}}, reports_steps=False)}),
        (signal.SIGINT, {"at": {"step2": {"all": [partial(sleep, 5), be_late]}}}),
        (
            signal.SIGTERM,
            {"at": {"step2": {"1": be_late}}, "first": internals.drop_the_record_of_collectives},
        ),
        (
            signal.SIGTERM,
            {"command": loop_command(at={3: {0: wait_for_a_message, 1: be_late}}, reports_steps=False)},
        ),
    ],
    ids=[
        "SIGTERM",
        "Ctrl-C",
        "SIGTERM in a script",
        "Ctrl-C in a script",
        "nobody waits",
        "no record",
        "irecv",
    ],
)
def test_a_signal_makes_a_stuck_job_say_where_it_is(start, number, plan):
    job = start(**plan)
    job.wait_for("late")
    job.signal(number, job.pids)
    job.wait_for_output("The stack of rank")
    assert re.search(r"\n  ranks? (0-)?1 on \S+ +running +actions.py:\d+ in (sleep|idle): ", job.output), (
        job.output
    )


def test_without_a_record_a_deadlock_is_described_by_its_stacks(start):
    plan = {"first": internals.drop_the_record_of_collectives, "strategy": {"stall_timeout": 6}}
    job = start(at={"step2": {"0": barrier}}, **plan)
    assert job.finish() == [1, 1]
    assert "(the stall_timeout)" in job.output
    assert re.search(r"rank 0 on \S+ +barrier +actions.py:\d+ in barrier: ", job.output), job.output
    assert "barrier must be called on every rank, not only on rank 0" in job.output
