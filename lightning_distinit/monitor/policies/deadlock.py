"""What follows when it is proven that the job can never go on. Only the default group can prove that."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_distinit.monitor import mismatch, snapshot
from lightning_distinit.monitor.hang_report import HangReport
from lightning_distinit.monitor.messages import STOPPED_STATUS, Awaited, EndJob, Message, Noted, Verdict
from lightning_distinit.monitor.policies import inspection
from lightning_distinit.monitor.state import JobState
from lightning_distinit.ranges import name_ranks

#: A rank whose collective has just failed is, for a moment, neither in it nor known to be broken.
_SECONDS_TO_NOTICE_AN_ABORT = 0.5


def ranks_deadlocked(job: JobState) -> Iterator[Message]:
    """End the job when all ranks wait, and one of them for a collective that can never complete.

    Each later inspection is judged too, as a rank may have answered the first one late.
    """
    topic = f"all waiting {job.wait_changes} at inspection {job.inspection and job.inspection.number}"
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
        cause = _different_collectives(job)
    elif mismatch.is_abandoned(snapshots.values()):
        waiting, exited = name_ranks(job.ranks), name_ranks(job.exited)
        cause = f"{exited} exited, and left {waiting} waiting{inspection.at_step(job)}"
    else:
        return
    yield Verdict(
        EndJob(-1, "", cause, STOPPED_STATUS if job.stop else 1, kind="deadlock"), is_inspected=True
    )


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
    is_any_aborted = any(job.ranks[rank].is_aborted for rank in job.endings)
    if is_any_aborted and job.now - job.verdict_at < _SECONDS_TO_NOTICE_AN_ABORT:
        return
    if not job.verdict.is_inspected and not inspection.is_inspected(job, job.verdict_at, is_thorough=True):
        yield from inspection.inspect(job, is_final=True)
        return
    end, report = job.verdict.end, inspection.make_report(job, "")
    if job.verdict.blames_odd_rank and not (odd := report.groups[0]).is_blocked and end.rank not in odd.ranks:
        end = job.end(odd.ranks[0], end.kind, end.cause, end.status)
    elif aborted := _aborted_by_gloo(report):
        cause = f"{_different_collectives(job)}, and gloo has aborted {name_ranks(aborted)} for that"
        end = EndJob(-1, "", cause, kind="deadlock")
    yield inspection.publish(job, replace(report, headline=f"ending the job: {end.summary}"), "ending")
    yield replace(end, told_by=job.speaker)


def _different_collectives(job: JobState) -> str:
    return f"the ranks are in different collectives{inspection.at_step(job)}"


def _aborted_by_gloo(report: HangReport) -> list[int]:
    """gloo aborts a rank that receives more bytes than it expects. NCCL's watchdog does so at a timeout."""
    is_gloo = all(each.backend == "gloo" for group in report.groups for each in group.first.collectives)
    is_certain = is_gloo and all(group.is_blocked for group in report.groups)
    groups = [group for group in report.groups if group.state == snapshot.ABORTED]
    has_witness = any(
        group.first.collectives or group.first.state == snapshot.BROKEN for group in report.groups
    )
    return [rank for group in groups for rank in group.ranks] if is_certain and has_witness else []


def _is_exception_to_blame(job: JobState) -> bool:
    """An exception that some rank has not put behind it explains more, and has its own rule."""
    raised = [rank for rank in job.ranks.values() if rank.exception]
    return bool(raised) and (len(raised) < len(job.ranks) or any(rank.is_in_run for rank in raised))
