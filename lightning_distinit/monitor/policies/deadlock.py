"""What follows when it is proven that the job can never go on. Only the default group can prove that."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_distinit.monitor import mismatch, snapshot
from lightning_distinit.monitor.messages import STOPPED_STATUS, Awaited, EndJob, Message, Noted, Verdict
from lightning_distinit.monitor.policies import inspection
from lightning_distinit.monitor.state import JobState
from lightning_distinit.ranges import name_ranks


def ranks_deadlocked(job: JobState) -> Iterator[Message]:
    """End the job when all ranks wait, and one of them for a collective that can never complete."""
    topic = f"all waiting {job.wait_changes}"
    if (
        not job.waiting
        or len(job.waiting) < len(job.ranks)
        or topic in job.said
        or _is_exception_to_blame(job)
    ):
        return
    is_current = job.inspection is not None and job.inspection.wait_changes == job.wait_changes
    if not (is_current and inspection.is_inspected(job, since=0)):
        yield from inspection.inspect(job)
        return
    yield Noted(topic)
    snapshots = inspection.snapshots_of(job)
    if any(
        snapshots[rank].state not in snapshot.BLOCKED or snapshots[rank].is_in_debugger for rank in job.ranks
    ):
        return
    if mismatch.is_mismatched(snapshots.values()):
        cause = f"the ranks are in different collectives{inspection.at_step(job)}"
    elif mismatch.is_abandoned(snapshots.values()):
        waiting, exited = name_ranks(job.ranks), name_ranks(job.exited)
        cause = f"{exited} exited, and left {waiting} waiting{inspection.at_step(job)}"
    else:
        return
    yield Verdict(EndJob(-1, "", cause, STOPPED_STATUS if job.stop else 1), is_inspected=True)


def rank_0_awaited(job: JobState) -> Iterator[Message]:
    """Tell rank 0 when all others wait in a collective. It may be waiting for them too, in a save."""
    topic = f"rank 0 awaited {job.wait_changes}"
    is_alone = 0 in job.ranks and 0 not in job.waiting and len(job.waiting) == len(job.ranks) - 1
    if is_alone and job.wait_changes and topic not in job.said:
        yield Noted(topic)
        yield Awaited(min(job.waiting.values(), default=2**62))


def explain_verdict(job: JobState) -> Iterator[Message]:
    """Print where the ranks are, and only then end the job."""
    assert job.verdict is not None
    if not job.verdict.is_inspected and not inspection.is_inspected(job, job.verdict_at, is_thorough=True):
        yield from inspection.inspect(job, is_final=True)
        return
    end, report = job.verdict.end, inspection.make_report(job, "")
    if job.verdict.blames_odd_rank and not (odd := report.groups[0]).is_blocked and end.rank not in odd.ranks:
        end = job.end(odd.ranks[0], end.cause, end.status)
    yield inspection.publish(job, replace(report, headline=f"ending the job: {end.summary}"), "ending")
    yield replace(end, told_by=job.speaker)


def _is_exception_to_blame(job: JobState) -> bool:
    """An exception that some rank has not put behind it explains more, and has its own rule."""
    raised = [rank for rank in job.ranks.values() if rank.exception]
    return bool(raised) and (len(raised) < len(job.ranks) or any(rank.is_in_run for rank in raised))
