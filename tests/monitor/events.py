"""Plays what three ranks report to the real policies, in no time.

An event is (rank, message), or a number of seconds that pass. A ``Snapshot`` with the number ``ANSWER`` is
not sent at once: it is what that rank answers from then on.
"""

from dataclasses import replace

from lightning_distinit.monitor import messages as m
from lightning_distinit.monitor.policies import decide
from lightning_distinit.monitor.snapshot import RUNNING
from lightning_distinit.monitor.state import JobState

RANKS = range(3)
ANSWER = -1


def everyone(message):
    return [(rank, message) for rank in RANKS]


def others(message):
    return [(rank, message) for rank in RANKS[1:]]


def play(events, ranks=RANKS, host="node{}".format):
    """The job's state at the end, and each command with its time."""
    job, found = JobState(len(ranks)), []
    answers = dict.fromkeys(ranks, m.Snapshot(ANSWER, RUNNING))
    for rank in ranks:
        job.join(rank, host(rank))
    for event in events:
        for _ in range(event if isinstance(event, int) else 1):
            if isinstance(event, int):
                job.advance(1)
            elif getattr(event[1], "inspection", None) == ANSWER:
                answers[event[0]] = event[1]
            else:
                job.receive(*event)
            new = list(decide(job))
            for inspect in [command for command in new if isinstance(command, m.Inspect)]:
                for rank, answer in answers.items():
                    job.receive(rank, replace(answer, inspection=inspect.number))
                new += decide(job)
            found += [(job.now, command) for command in new]
    return job, found


def commands(events):
    return [command for _, command in play(events)[1]]


def only(kind, events):
    return [command for command in commands(events) if isinstance(command, kind)]
