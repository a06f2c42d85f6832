"""What follows when the ranks make no progress, and nothing proves that they never will."""

import math
from collections.abc import Iterable, Iterator

from lightning_distinit import deadlines
from lightning_distinit.monitor import snapshot
from lightning_distinit.monitor.messages import Message, Notice, Verdict
from lightning_distinit.monitor.policies import inspection
from lightning_distinit.monitor.state import JobState, RankState
from lightning_distinit.ranges import name_ranks

_SECONDS_UNTIL_UNRESPONSIVE = 1.5
#: Ranks are first inspected after this share of the time for a report, as a signal may end them any moment.
_FIRST_LOOK = 1 / 8
_SECONDS_EARLY = 0.5


def stall_reported(job: JobState) -> Iterator[Message]:
    """Say who is waited for, after a minute and whenever that time has doubled."""
    if (stall := job.stall) is None:
        return
    waited, lead = job.now - stall.since, deadlines.ANSWER
    due = deadlines.STALL_REPORT * 2.0 ** math.floor(math.log2((waited + lead) / deadlines.STALL_REPORT))
    is_shown, topic = due >= deadlines.STALL_REPORT, f"stall since {stall.since} for {due}"
    if due < _FIRST_LOOK * deadlines.STALL_REPORT or topic in job.said:
        return
    if not inspection.is_inspected(job, stall.since + due - lead, is_thorough=is_shown):
        yield from inspection.inspect(job, is_thorough=is_shown)
    elif is_shown and waited >= due - _SECONDS_EARLY:
        headline = f"{_who_waits(job, due)}. The job is left running."
        yield inspection.publish(job, inspection.make_report(job, headline), topic)


def stall_ended(job: JobState) -> Iterator[Message]:
    """Say when a job that was reported as stalled goes on."""
    stall = job.ended_stall
    if stall is None or job.is_interrupted or (topic := f"end of stall since {stall.since}") in job.said:
        return
    if f"stall since {stall.since} for {deadlines.STALL_REPORT}" in job.said:
        yield Notice(job.speaker, f"the job is moving again, after {job.now - stall.since:.0f} s.", topic)


def stuck_job_interrupted(job: JobState) -> Iterator[Message]:
    """Show where a stuck job is when a signal comes. After Ctrl-C or a fatal one, it is too late to ask."""
    since = _stuck_since(job)
    if since is None or (topic := f"interrupted since {since}") in job.said:
        return
    stop, last = job.stop, job.inspection
    if job.is_interrupted and last and last.began_at >= since and len(last.unanswered) < len(job.ranks):
        headline = f"the job was stuck when it was interrupted: {_who_waits(job, job.now - since)}"
        yield inspection.publish(job, inspection.make_report(job, headline), topic)
    elif stop and not stop.reached_by and job.now - since >= deadlines.STUCK_AT_STOP:
        if not inspection.is_inspected(job, max(since, stop.requested_at), is_thorough=True):
            yield from inspection.inspect(job, is_thorough=True)
            return
        headline = f"rank {stop.asker.number} {stop.reason}, but {_who_waits(job, job.now - since)}"
        yield inspection.publish(job, inspection.make_report(job, headline), topic)
    elif job.stall is None and not inspection.is_inspected(job, since):
        yield from inspection.inspect(job)


def no_progress(job: JobState) -> Iterator[Message]:
    """End the job when no rank has moved for the user's ``stall_timeout``."""
    running = [rank for rank in job.ranks.values() if rank.run.stall_timeout and rank.is_in_run]
    timeout = max((rank.run.stall_timeout for rank in running), default=0.0)
    if not running or job.now - job.moved_at <= timeout + job.lag:
        return
    if any(rank.run.has_steps for rank in running) or _is_any_waiting(running, timeout):
        cause = f"fell behind, and the job made no progress for {timeout:g} s (the stall_timeout)"
        yield Verdict(job.end(slowest(job, running).number, "stall", cause), blames_odd_rank=True)


def slowest(job: JobState, ranks: Iterable[RankState]) -> RankState:
    """An unresponsive rank, or else one that isn't waiting, or else the one that is least far."""

    def how_far(rank: RankState) -> tuple[int, ...]:
        beat, is_responsive = rank.heartbeat, job.now - rank.heard_at < _SECONDS_UNTIL_UNRESPONSIVE + job.lag
        is_waiting = rank.number in job.waiting or (beat.waited > 0 and not rank.run.has_steps)
        return is_responsive, is_waiting, rank.run.run, beat.collectives, beat.progress

    return min(ranks, key=how_far)


def _stuck_since(job: JobState) -> float | None:
    """Since when some rank has waited for others, or all have been idle."""
    if job.stall:
        return job.stall.since
    is_all_idle = job.idle and len(job.idle) == len(job.ranks)
    return next(reversed(job.idle.values())) - deadlines.IDLE if is_all_idle else None


def _who_waits(job: JobState, seconds: float) -> str:
    states = {rank: one.state for rank, one in inspection.snapshots_of(job).items()}
    waiting = [rank for rank, state in states.items() if state in snapshot.BLOCKED]
    working = [rank for rank, state in states.items() if state not in snapshot.NOT_AT_WORK]
    if not waiting:
        return f"no rank has moved for {seconds:.0f} s{inspection.at_step(job)}"
    awaited = working or states.keys() - waiting
    whom = name_ranks(awaited) if awaited else "each other"
    verb = "have" if len(waiting) > 1 else "has"
    return f"{name_ranks(waiting)} {verb} waited {seconds:.0f} s for {whom}{inspection.at_step(job)}"


def _is_any_waiting(ranks: list[RankState], seconds: float) -> bool:
    """With NCCL a rank doesn't wait in the collective itself, but it is then ahead in their count."""
    counts = {rank.heartbeat.collectives for rank in ranks if rank.heartbeat.is_asynchronous}
    return len(counts) > 1 or any(rank.heartbeat.waited > seconds for rank in ranks)
