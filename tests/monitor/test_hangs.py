"""What counts as proof of a deadlock, when a stall is reported, and what the reports say."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit.monitor import messages as m
from lightning_distinit.monitor import mismatch, stacks
from lightning_distinit.monitor import snapshot as s
from lightning_distinit.monitor.hang_report import HangReport, group_ranks
from tests.monitor.events import ANSWER, everyone, only, others, play

RUN = everyone(m.RunStarted(1))
LINE = s.Site("train.py:9 in main: work()")
GRADIENTS = s.Collective(7, "all_reduce", "gloo", 40, True, replace(LINE, call="gradients"))
BARRIER = s.Collective(7, "barrier", is_awaited=True, site=LINE)
EARLIER = replace(GRADIENTS, number=6, is_awaited=False)


def nccl(collective, **changes):
    return replace(collective, backend="nccl", **changes)


def waits(ranks, *collectives, **fields):
    last = collectives[-1] if collectives else s.Collective(0, "recv", site=LINE)
    fields = {"state": s.WAITING, "operation": last.operation, "site": last.site, **fields}
    answer = m.Snapshot(ANSWER, collectives=collectives, **fields)
    return [(rank, message) for rank in ranks for message in (answer, m.Waiting(True, last.number))]


def exits(rank, *collectives):
    return [(rank, m.Snapshot(0, s.EXITED, collectives=collectives)), (rank, m.Exited(0))]


REST = waits([1, 2], GRADIENTS)
DEADLOCKS = {
    "two operations": [*waits([0], BARRIER), *REST],
    "two sizes": [*waits([0], replace(GRADIENTS, size=11)), *REST],
    "one of them asynchronous": [*waits([0], replace(BARRIER, is_awaited=False)), *REST],
    "a broadcast that NCCL's root has finished": [
        *waits([0], nccl(BARRIER, operation="broadcast", is_awaited=False), nccl(GRADIENTS, number=8)),
        *waits([1, 2], nccl(GRADIENTS)),
    ],
    "after an exception that all have caught": [
        *everyone(m.Raised("MemoryError")),
        *everyone(m.RunEnded()),
        *waits([0], BARRIER),
        *REST,
    ],
    "a rank's first answer is late": [
        *REST,
        (0, m.Snapshot(ANSWER, s.HOLDING_GIL)),
        (0, m.Waiting(True, 7)),
        1,
        waits([0], BARRIER)[0],
        5,
    ],
    "a rank has exited": [*exits(0, nccl(EARLIER)), *waits([1, 2], nccl(GRADIENTS))],
    "it exits later": [*waits([1, 2], nccl(GRADIENTS)), 30, *exits(0, nccl(EARLIER))],
    "gloo has lost it": [*exits(0), *waits([1, 2], GRADIENTS, state=s.BROKEN)],
}
UNPROVEN = {
    "one long collective": waits(range(3), GRADIENTS),
    "a rank is still at work": [*waits([0], BARRIER), *waits([1], GRADIENTS)],
    "it has moved on when asked": [*waits([0], BARRIER, state=s.RUNNING), *REST],
    "a rank is one ahead": [
        *waits([0], replace(GRADIENTS, is_awaited=False), replace(BARRIER, number=8)),
        *REST,
    ],
    "a subgroup or a recv": [*waits([0], EARLIER, operation="recv"), *REST],
    "all asynchronous": [
        *waits([0], replace(BARRIER, is_awaited=False)),
        *waits([1, 2], replace(GRADIENTS, is_awaited=False)),
    ],
    "two backends": [*waits([0], nccl(BARRIER)), *REST],
    "NCCL's barrier and an all_reduce like it": [
        *waits([0], nccl(BARRIER, size=1)),
        *waits([1, 2], nccl(GRADIENTS, size=1)),
    ],
    "an uneven gather": [
        *waits([0], replace(GRADIENTS, operation="all_to_all", size=3)),
        *waits([1, 2], replace(GRADIENTS, operation="all_to_all")),
    ],
    "an unknown size": [*waits([0], replace(GRADIENTS, size=0)), *REST],
    "a coalesced collective": [*waits([0], replace(BARRIER, operation="coalesced")), *REST],
    "a debugger": [*waits([0], BARRIER, is_in_debugger=True), *REST],
    "no record": [*waits([0], operation="barrier"), *waits([1, 2], operation="all_reduce")],
    "a rank has done its part and exited": [*exits(0, replace(GRADIENTS, is_awaited=False)), *REST],
    "it has left no record": [*exits(0), *REST],
    "the others don't need it": [*exits(0, EARLIER), *waits([1, 2], EARLIER, operation="barrier")],
    "a timeout in their subgroup": [*exits(0, EARLIER), *waits([1, 2], EARLIER, state=s.BROKEN)],
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_proven_deadlock_ends_the_job_at_once_after_one_report(name):
    *_, report, end = only(m.Notice | m.EndJob, [*RUN, *DEADLOCKS[name]])
    assert report.text.startswith(f"ending the job: {end.cause}\n")
    assert (end.rank, end.status, end.told_by) == (-1, 1, report.rank)


@pytest.mark.parametrize("name", UNPROVEN)
def test_anything_less_is_reported_after_a_minute_and_left_alone(name):
    job, found = play([*RUN, *UNPROVEN[name], 1000])
    assert job.failure is None
    assert [time for time, command in found if isinstance(command, m.Notice)] == [58, 118, 238, 478, 958]
    assert sum(isinstance(command, m.Inspect) for _, command in found) < 12


def test_an_exception_explains_more_than_the_deadlock_that_follows():
    raised = [(0, m.Raised("ValueError: bug", collectives=6)), *others(m.Heartbeat(7))]
    (end,) = only(m.EndJob, [*RUN, *raised, *waits([0], BARRIER), *REST, 10])
    assert end.cause == "raised ValueError: bug"


def test_a_deadlock_during_a_stop_has_the_status_of_a_stop():
    (end,) = only(m.EndJob, [*RUN, (1, m.StopRequested("received SIGTERM")), *DEADLOCKS["two operations"]])
    assert end.status == 143


def test_a_stall_names_who_is_waited_for_and_says_when_it_is_over():
    stopped = (0, m.Snapshot(ANSWER, s.STOPPED))
    events = [*RUN, (1, m.AtStep(412)), stopped, *REST, 70, *others(m.Waiting(False)), 500]
    report, over = only(m.Notice, events)
    assert report.text.splitlines() == [
        "ranks 1-2 have waited 60 s for rank 0 at step 412. The job is left running.",
        "  rank 0 on node0   stopped",
        "  ranks 1-2         all_reduce   train.py:9 in main: work() (gradients)",
    ]
    assert over.text == "the job is moving again, after 72 s."


def test_many_short_waits_are_no_stall():
    assert only(m.Notice, [*RUN, *[*REST, 50, *others(m.Waiting(False))] * 5]) == []


SIGTERM, CTRL_C = (1, m.StopRequested("received SIGTERM")), (1, m.Interrupted())


@pytest.mark.parametrize(
    ("events", "headline"),
    [
        ([*REST, 20, SIGTERM], "rank 1 received SIGTERM, but ranks 1-2 have waited 22 s for rank 0"),
        ([SIGTERM, *REST, 4], "rank 1 received SIGTERM, but ranks 1-2 have waited 5 s for rank 0"),
        ([*everyone(m.Idle(True)), SIGTERM], "rank 1 received SIGTERM, but no rank has moved for 10 s"),
        (
            [*REST, 8, CTRL_C],
            "the job was stuck when it was interrupted: ranks 1-2 have waited 10 s for rank 0",
        ),
        ([*everyone(m.Idle(True)), CTRL_C], "the job was stuck when it was interrupted: no rank has moved"),
        ([*REST, 8, *others(m.Waiting(False)), SIGTERM, CTRL_C], None),
        ([(0, m.Idle(True)), SIGTERM, CTRL_C], None),
    ],
)
def test_a_signal_shows_where_a_stuck_job_is(events, headline):
    notices = only(m.Notice, [*RUN, *events, CTRL_C, 3])
    assert [notice.text[: len(headline or "")] for notice in notices] == ([headline] if headline else [])


def test_a_stall_timeout_blames_the_rank_that_the_others_wait_for():
    timed = everyone(m.RunStarted(1, stall_timeout=10))
    working = [(2, m.Heartbeat(9)), *waits([0, 1], GRADIENTS), (0, m.Waiting(False))]
    (end,) = only(m.EndJob, [*timed, *working, 11])
    assert (end.rank, end.host) == (2, "node2")


def test_rank_0_hears_when_all_others_wait():
    assert only(m.Awaited, [*RUN, *waits([1], GRADIENTS), 5]) == []
    assert only(m.Awaited, [*RUN, *waits([1], EARLIER), *waits([2], GRADIENTS), 5]) == [m.Awaited(6)]


def test_the_report_on_1024_ranks_fits_on_a_screen_and_begins_with_the_odd_one():
    snapshots = {
        rank: m.Snapshot(
            1, s.WAITING, "all_reduce", s.Site(f"train.py:{rank % 50}"), stack='File "a", line 1 in f'
        )
        for rank in range(1024)
    }
    snapshots[700] = m.Snapshot(1, s.LOADING, site=LINE, stack='  File "a.py", line 1, in f\n' * 100)
    groups = group_ranks(snapshots, {rank: f"node{rank // 8}" for rank in snapshots})
    lines = str(HangReport("headline", groups)).splitlines()
    assert " ".join(lines[1].split()) == "rank 700 on node87 in the data loader train.py:9 in main: work()"
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert sorted(rank for group in groups for rank in group.ranks) == list(range(1024))


OPERATIONS = st.tuples(st.sampled_from(["barrier", "all_reduce", "broadcast", "gather"]), st.integers(1, 3))


@given(st.lists(OPERATIONS, min_size=1, max_size=30), st.data())
def test_ranks_that_run_one_program_never_mismatch_wherever_each_is(program, data):
    def rank():
        end = data.draw(st.integers(1, len(program)))
        begun = [
            s.Collective(number, operation, "gloo", size, is_awaited=number == end)
            for number, (operation, size) in enumerate(program[:end], 1)
        ]
        return m.Snapshot(1, s.WAITING, collectives=tuple(begun[-10:]))

    snapshots = {number: rank() for number in range(4)}
    assert not mismatch.is_mismatched(snapshots.values())
    assert mismatch.first_difference(snapshots) == {}


PACKAGES = "/env/lib/python3.11/site-packages"
BARRIER_FRAME = (f"{PACKAGES}/torch/distributed/distributed_c10d.py", 5, "barrier")


@pytest.mark.parametrize(
    ("stack", "site"),
    [
        ([("/home/me/torch/train.py", 3, "main"), BARRIER_FRAME], s.Site("train.py:3 in main")),
        (
            [
                ("/a.py", 1, "main"),
                (f"{PACKAGES}/lightning/pytorch/trainer/trainer.py", 2, "log_dir"),
                BARRIER_FRAME,
            ],
            s.Site("a.py:1 in main", call="log_dir"),
        ),
        (
            [
                ("/a.py", 1, "main"),
                (f"{PACKAGES}/other/api.py", 2, "upload"),
                ("/env/lib/python3.11/ssl.py", 9, "read"),
            ],
            s.Site("a.py:1 in main", via="upload"),
        ),
        (
            [("/env/bin/train", 8, "<module>"), (f"{PACKAGES}/project/model.py", 4, "step"), BARRIER_FRAME],
            s.Site("model.py:4 in step"),
        ),
        ([], s.Site()),
    ],
)
def test_a_stack_is_reduced_to_the_users_line(stack, site):
    assert stacks.site_of(stack) == site
    assert stacks.from_text(stacks.to_text(stack)) == stack
