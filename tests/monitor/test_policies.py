"""A table of what three ranks report, and what the coordinator must make of it."""

import pytest

from lightning_distinit.monitor import messages as m
from tests.monitor.events import RANKS, commands, everyone, only, others

BUG = m.Raised("ValueError: bug", "trace", collectives=5)
SIGTERM = m.StopRequested("received SIGTERM")


RUN, TIMED = everyone(m.RunStarted(1)), everyone(m.RunStarted(1, stall_timeout=10))
PATIENT = everyone(m.RunStarted(1, stall_timeout=65))
SCRIPT = everyone(m.RunStarted(1, stall_timeout=10, has_steps=False))
AGREED = [*RUN, (1, SIGTERM), *everyone(m.Position((1, 7, 0)))]
STOPPED = [*AGREED, *everyone(m.StopReached())]
IN_DIFFERENT_CALLS = [
    (0, m.Heartbeat(call="barrier", idle=31)),
    *others(m.Heartbeat(call="backward", idle=31)),
]
CUT_OFF = (2, m.Silent(True))


FAILURES = {
    "an error status": ([(1, m.Exited(3))], 1, "exited with status 3"),
    "143 with no stop": ([*AGREED, (1, m.Exited(143))], 1, "exited with status 143"),
    "an error after the stop": ([*STOPPED, (1, m.Exited(1))], 1, "exited with status 1"),
    "a status after an exception": ([*RUN, (1, BUG), (1, m.Exited(1))], 1, "after ValueError: bug"),
    "the first of two": ([(2, m.Failed("was killed")), (0, m.Failed("raised"))], 2, "was killed"),
    "after rank 0 has left": ([(0, m.Exited(0)), (2, m.Failed("raised"))], 2, "raised"),
    "peers wait for a rank that has raised": ([*RUN, (0, BUG), *others(m.Heartbeat(6)), 5], 0, "raised Val"),
    "or that has caught it": ([*RUN, (0, BUG), (0, m.RunEnded()), *others(m.Heartbeat(6)), 5], 0, "raised"),
    "a hook's own collective": ([*RUN, (0, BUG), (0, m.Heartbeat(6)), 31], 0, "raised ValueError"),
    "a deadlock after SIGTERM": ([*AGREED, *IN_DIFFERENT_CALLS], 1, "waiting in different collectives"),
    "a stall": ([*TIMED, 5, *others(m.Heartbeat(6)), 11], 0, "no progress for 10 s"),
    "a stall during a stop": ([*TIMED, (1, SIGTERM), *others(m.Heartbeat(6)), 11], 0, "fell behind"),
    "one suspended rank": ([*TIMED, *others(m.Heartbeat(6)), (0, m.Suspended(True)), 11], 0, "fell behind"),
    "a script's collective": ([*SCRIPT, 10, *others(m.Heartbeat(waited=11)), 1], 0, "fell behind"),
    "NCCL's queue": (
        [
            *SCRIPT,
            *everyone(m.Heartbeat(5, is_asynchronous=True)),
            *others(m.Heartbeat(6, is_asynchronous=True)),
            11,
        ],
        0,
        "fell behind",
    ),
    "an outage": ([*RUN, 500, CUT_OFF, 181], 2, "can't be reached from node0"),
    "an outage and a stall_timeout": ([*TIMED, CUT_OFF, 11], 2, "no progress for 10 s"),
    "an outage that began 40 s ago": ([*PATIENT, 40, CUT_OFF, 26], 2, "can't be reached"),
    "a stall after an outage": ([*PATIENT, 40, CUT_OFF, 8, (2, m.Silent(False)), 66], 0, "fell behind"),
    "an outage in a save": ([*RUN, (2, m.Saving(True)), CUT_OFF, 181], 2, "can't be reached"),
    "an outage in a script": ([CUT_OFF, *everyone(m.Heartbeat(4))[:2], 181], 2, "can't be reached"),
}
HEALTHY = {
    "silence": [*RUN, 5000],
    "all exit": everyone(m.Exited(0)),
    "all stop": [*STOPPED, *everyone(m.Exited(143))],
    "all raise and handle it slowly": [*RUN, *everyone(BUG), *everyone(m.Heartbeat(6)), 5000],
    "a slow hook while the others work": [*RUN, (0, BUG), *others(m.Heartbeat(5)), 5000],
    "caught, and the others have finished": [*RUN, (0, BUG), *everyone(m.RunEnded()), 5000],
    "the rank that has raised is saving": [*RUN, (0, BUG), (0, m.Saving(True)), *others(m.Heartbeat(6)), 500],
    "or is in a debugger": [
        *RUN,
        (0, BUG),
        (0, m.Heartbeat(5, is_debugging=True)),
        *others(m.Heartbeat(6)),
        500,
    ],
    "a long hook after SIGTERM": [*AGREED, *others(m.Heartbeat(call="barrier", idle=900)), 5000],
    "a slow collective after SIGTERM": [*AGREED, *everyone(m.Heartbeat(call="gather", idle=900)), 5000],
    "a long save at the stop": [*STOPPED, (0, m.Saving(True)), 5000],
    "one rank saves, and the others wait": [*AGREED, (0, m.Saving(True)), *IN_DIFFERENT_CALLS, 5],
    "the user's own save after the stop": [*STOPPED, *IN_DIFFERENT_CALLS, 5],
    "slow steps": [*TIMED, 9, (0, m.Heartbeat(1)), 9, (1, m.Heartbeat(progress=1)), 9],
    "a long save": [*TIMED, (0, m.Saving(True)), 500, (0, m.Saving(False)), 9],
    "a rank joins the run late": [*others(m.RunStarted(1, stall_timeout=10)), 500],
    "a pause between runs": [*TIMED, *everyone(m.RunEnded()), 500],
    "a script's pause": [*SCRIPT, 500],
    "a suspended job": [*TIMED, *everyone(m.Suspended(True)), 500, *everyone(m.Suspended(False)), 9],
    "an outage that ends": [*RUN, CUT_OFF, 170, (2, m.Silent(False)), 5000],
    "an outage beside progress": [*RUN, CUT_OFF, 170, (0, m.Heartbeat(1)), 170],
    "an outage within the stall_timeout": [*everyone(m.RunStarted(1, stall_timeout=600)), CUT_OFF, 590],
    "an outage that ends just in time": [*PATIENT, 40, CUT_OFF, 20, (2, m.Silent(False)), 64],
    "an outage after the last run": [*RUN, *everyone(m.RunEnded()), CUT_OFF, 5000],
}


@pytest.mark.parametrize("name", FAILURES)
def test_the_job_ends_once_and_names_the_rank(name):
    events, rank, cause = FAILURES[name]
    (end,) = only(m.EndJob, [*events, (1, m.Failed("is too late")), 1])
    assert (end.rank, end.host) == (rank, f"node{rank}")
    assert cause in end.cause


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_left_alone(name):
    assert only(m.EndJob, HEALTHY[name]) == []


@pytest.mark.parametrize(
    ("events", "verdicts"),
    [
        (everyone(BUG), [True]),
        ([(0, BUG), 29, *others(BUG)], [True]),
        ([(0, BUG), 29], []),
        ([(0, BUG), 31, *others(BUG)], [False]),
        ([(0, BUG), (1, m.Heartbeat(6))], [False]),
        ([(0, BUG), (1, m.RunEnded())], [False]),
        ([(0, BUG), *others(m.Raised("other", collectives=6))], [False]),
        ([(0, m.Exited(0)), *others(BUG)], [False]),
    ],
)
def test_whether_the_ranks_have_raised_together(events, verdicts):
    assert [verdict.together for verdict in only(m.RaiseVerdict, [*RUN, *events])] == verdicts


@pytest.mark.parametrize(
    ("positions", "point"),
    [
        ([((1, 7, 0), 0), ((1, 6, 0), 0), ((1, 7, 0), 0)], (1, 8, 0)),
        ([((1, 7, 2), 5), ((1, 7, 0), 5), ((1, 7, 3), 5)], (1, 7, 4)),
        ([((1, 7, 2), 3), ((1, 7, 0), 5), ((1, 7, 3), 5)], (1, 8, 0)),
        ([((1, 9, 0), 0), ((2, 0, 0), 0), ((1, 9, 0), 0)], (2, 1, 0)),
    ],
)
def test_the_stop_is_the_first_point_that_all_will_come_to(positions, point):
    answers = [(rank, m.Position(*position)) for rank, position in enumerate(positions)]
    assert commands([*RUN, (1, SIGTERM), (2, SIGTERM), *answers]) == [
        m.ReportPosition(),
        m.StopAt(point, 1, "node1", SIGTERM.reason),
    ]


def test_a_second_stop_is_kept_until_all_have_reached_the_first():
    caught = [(0, m.StopReached()), (0, m.RunStarted(2)), (0, SIGTERM)]
    assert len(only(m.ReportPosition, [*AGREED, *caught])) == 1
    assert len(only(m.ReportPosition, [*AGREED, *caught, *others(m.StopReached())])) == 2


def test_ranks_leave_one_by_one():
    events = [(2, m.Exiting()), (1, m.Exiting()), *everyone(m.Exited(0))]
    assert commands(events) == [m.Exiting(), *map(m.ExitAllowed, RANKS), m.JobFinished()]


def test_nobody_waits_for_ever_for_a_silent_rank_to_exit():
    assert only(m.JobFinished, [CUT_OFF, (0, m.Exited(0)), (1, m.Exited(0)), 200]) == [m.JobFinished()]


def test_a_late_rank_and_each_outage_are_named_once():
    (late,) = only(m.Notice, [*AGREED, *others(m.StopReached()), 500])
    assert "still waiting for rank 0 on node0" in late.text
    outages = only(m.Notice, [*RUN, CUT_OFF, 5, CUT_OFF, (2, m.Silent(False)), 5, CUT_OFF, 5])
    assert [(notice.rank, notice.text[:31]) for notice in outages] == [
        (0, "node2 (rank 2) has not answered")
    ] * 2
