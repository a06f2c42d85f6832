"""What the policies for stuck jobs share: asking the ranks where they are, and reporting the answers."""

from collections.abc import Iterator

from lightning_distinit import deadlines
from lightning_distinit.monitor import snapshot
from lightning_distinit.monitor.hang_causes import likely_cause
from lightning_distinit.monitor.hang_report import HangReport, group_ranks
from lightning_distinit.monitor.messages import Inspect, Message, Notice, Snapshot
from lightning_distinit.monitor.state import JobState

_NO_ANSWER = Snapshot(0, snapshot.SILENT)
_NO_RECORD = Snapshot(0, snapshot.EXITED)


def is_inspected(job: JobState, since: float, *, is_thorough: bool = False) -> bool:
    """Whether the ranks have been asked at that time or later, and have had their time to answer."""
    last = job.inspection
    return bool(last and last.began_at >= since and last.is_thorough >= is_thorough and _is_over(job))


def inspect(job: JobState, *, is_thorough: bool = False, is_final: bool = False) -> Iterator[Message]:
    """Ask the ranks, unless they are still answering."""
    if _is_over(job):
        yield Inspect(job.inspection.number + 1 if job.inspection else 1, is_thorough or is_final, is_final)


def snapshots_of(job: JobState) -> dict[int, Snapshot]:
    """Every rank's answer to the last inspection, or its last word."""
    number = job.inspection.number if job.inspection else 0
    found = {rank.number: rank.last_snapshot or _NO_RECORD for rank in job.exited.values()}
    for rank in job.ranks.values():
        answer = rank.snapshot if rank.snapshot and rank.snapshot.inspection == number else None
        found[rank.number] = answer or rank.last_snapshot or _NO_ANSWER
    return found


def make_report(job: JobState, headline: str) -> HangReport:
    snapshots = snapshots_of(job)
    groups = group_ranks(snapshots, {rank.number: rank.host for rank in job.all_ranks()})
    is_hopeless = all(group.state in snapshot.NOT_AT_WORK for group in groups)
    has_cause = is_hopeless and len(groups) > 1
    return HangReport(headline, groups, likely_cause(snapshots, groups) if has_cause else "")


def publish(job: JobState, report: HangReport, topic: str) -> Notice:
    return Notice(job.speaker, str(report), topic, report.to_json())


def at_step(job: JobState) -> str:
    step = max((rank.step for rank in job.all_ranks()), default=-1)
    return f" at step {step}" if step >= 0 else ""


def _is_over(job: JobState) -> bool:
    last = job.inspection
    return last is None or not last.unanswered or job.now - last.began_at > deadlines.ANSWER + job.lag
