"""Whole jobs of many simulated ranks, with the real policies and each rank's real side of a stop.

Messages keep their order on one connection, as TCP does. But each has a delay of its own, so those of
different ranks overtake each other.
"""

import random
from collections import deque

import pytest

from lightning_distinit.monitor import messages as m
from lightning_distinit.monitor.policies import decide
from lightning_distinit.monitor.snapshot import RUNNING, WAITING
from lightning_distinit.monitor.state import JobState
from lightning_distinit.monitor.stop_agreement import StopAgreement
from lightning_distinit.monitor.wire import decode, encode

TICK = 0.25
STEPS = 12
SEEDS = range(40)


class Link:
    def __init__(self, job):
        self.job, self.queue = job, deque()

    def send(self, message):
        self.queue.append((self.job.now + self.job.random.expovariate(4), encode(message)))

    def receive(self):
        while self.queue and self.queue[0][0] <= self.job.now:
            yield decode(self.queue.popleft()[1])


class Rank:
    """Each step is some work, a collective and a boundary. An uneven evaluation follows every third."""

    def __init__(self, job, number, stall_timeout):
        self.job, self.number, self.up, self.down = job, number, Link(job), Link(job)
        self.agreement = StopAgreement(number, self.up.send)
        self.up.send(m.RunStarted(self.agreement.begin_run(), stall_timeout))
        self.collectives = self.progress = 0
        self.heard, self.stopped_at, self.has_exited = [], None, False
        self.is_waiting, self.script = False, self.train()

    def train(self):
        for step in range(STEPS):
            yield from self.work()
            yield from self.job.faults.get((self.number, step), lambda rank: ())(self)
            self.collectives += 1
            while any(rank.collectives < self.collectives for rank in self.job.ranks):
                self.is_waiting = True
                yield
            self.is_waiting = False
            batches = self.job.random.randrange(4) if step % 3 == 2 else 0
            for batch in range(batches + 1):
                while self.agreement.is_pending and not self.agreement.decision:  # The real rank blocks here.
                    yield
                self.progress += 1
                if self.agreement.pass_batch() if batch else self.agreement.pass_boundary(batches):
                    self.stopped_at = (step, batch)
                    return
                yield from self.work()

    def work(self, ticks=None):
        yield from range(self.job.random.randrange(4) if ticks is None else ticks)

    def tick(self):
        for message in self.down.receive():
            self.heard.append(message)
            if isinstance(message, m.ReportPosition) and not self.has_exited:
                self.up.send(self.agreement.report_position())
            elif isinstance(message, m.StopAt):
                self.agreement.decide(message)
            elif isinstance(message, m.Inspect):
                self.up.send(m.Snapshot(message.number, WAITING if self.is_waiting else RUNNING))
        if self.has_exited:
            return
        self.up.send(m.Heartbeat(self.collectives, self.progress))
        if next(self.script, "done") == "done":
            self.has_exited = True
            self.up.send(m.RunEnded())
            self.up.send(m.Exited(143 if self.stopped_at else 0))


class Job:
    def __init__(self, seed, stall_timeout=0.0):
        self.random, self.now, self.faults = random.Random(seed), 0.0, {}
        size = self.random.choice([1, 2, 2, 3, 5, 8, 24] if seed else [128])
        self.state = JobState(size)
        self.ranks = [Rank(self, number, stall_timeout) for number in range(size)]
        for rank in self.ranks:
            self.state.join(rank.number, f"node{rank.number // 8}")

    def plan(self, fault, rank=None, step=None):
        """Have some rank run this generator before some step's collective. Returns that rank and step."""
        rank = self.random.randrange(len(self.ranks)) if rank is None else rank
        step = self.random.randrange(STEPS - 3) if step is None else step
        self.faults[rank, step] = fault
        return rank, step

    def run(self):
        """Until every rank has heard how the job has ended. Returns the failure, if any."""
        while not all({m.EndJob, m.JobFinished} & set(map(type, rank.heard)) for rank in self.ranks):
            assert self.now < 600, "the job hangs"
            self.now += TICK
            self.state.advance(TICK)
            for rank in self.random.sample(self.ranks, len(self.ranks)):
                rank.tick()
                for message in rank.up.receive():
                    self.state.receive(rank.number, message)
            for command in decide(self.state):
                for rank in self.ranks:
                    rank.down.send(command)
        (failure,) = {
            next((one for one in rank.heard if isinstance(one, m.EndJob)), None) for rank in self.ranks
        }
        return failure

    def verdicts(self):
        return {one.together for rank in self.ranks for one in rank.heard if isinstance(one, m.RaiseVerdict)}


def sigterm(rank):
    rank.agreement.request("received SIGTERM")
    yield from rank.work(rank.job.random.choice([8, 8, 200]))  # A hook may take long.


def hang(rank):
    while True:
        yield


def die(rank):
    rank.up.send(m.Failed("was killed"))
    yield from hang(rank)


def raise_alone(rank):
    rank.up.send(m.Raised("ValueError", collectives=rank.collectives))
    yield from hang(rank)


def raise_and_recover(rank):
    yield from rank.work(rank.job.random.randrange(40))
    rank.up.send(m.Raised("MemoryError", collectives=rank.collectives))
    while not any(isinstance(message, m.RaiseVerdict) for message in rank.heard):
        yield


def save_slowly(rank):
    rank.up.send(m.Saving(True))
    yield from rank.work(60)
    rank.up.send(m.Saving(False))


@pytest.mark.parametrize("seed", SEEDS)
def test_all_ranks_stop_at_one_point(seed):
    job = Job(seed)
    step = min(job.plan(sigterm)[1] for _ in range(job.random.randint(1, 3)))
    assert job.run() is None
    (point,) = {rank.stopped_at for rank in job.ranks}
    assert point[0] >= step


@pytest.mark.parametrize("seed", SEEDS)
def test_a_failure_names_its_rank_and_comes_soon(seed):
    job = Job(seed, stall_timeout=8 if seed % 3 == 2 else 0.0)
    fault, cause = [(die, "was killed"), (raise_alone, "raised ValueError"), (hang, "fell behind")][seed % 3]
    if fault is raise_alone and len(job.ranks) == 1:
        fault, cause = die, "was killed"  # A lone rank keeps nobody waiting.
    culprit, _ = job.plan(fault)
    failure = job.run()
    assert (failure.rank, failure.cause[: len(cause)]) == (culprit, cause)
    assert job.now - job.state.moved_at < 12 + 2 * (fault is hang)  # The ranks are asked where they are.
    assert job.verdicts() <= {False}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slow_save_and_an_exception_on_all_ranks_end_nothing(seed):
    job = Job(seed, stall_timeout=12)
    job.plan(save_slowly, step=2)
    for rank in job.ranks:
        job.plan(raise_and_recover, rank.number, step=5)
    assert job.run() is None
    assert job.verdicts() == {True}
    assert {rank.collectives for rank in job.ranks} == {STEPS}
