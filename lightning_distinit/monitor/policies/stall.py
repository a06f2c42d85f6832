"""What follows when the ranks make no progress."""

from collections.abc import Iterable, Iterator

from lightning_distinit.monitor.messages import EndJob, Message
from lightning_distinit.monitor.state import JobState, RankState

_SECONDS_UNTIL_UNRESPONSIVE = 1.5
_MOST_STACKS = 8


def no_progress(job: JobState) -> Iterator[Message]:
    """End the job when no rank has moved for the user's ``stall_timeout``."""
    running = [rank for rank in job.ranks.values() if rank.is_in_run and rank.run.stall_timeout]
    timeout = max((rank.run.stall_timeout for rank in running), default=0.0)
    if not running or job.now - job.moved_at <= timeout:
        return
    if any(rank.run.has_steps for rank in running) or _is_any_waiting(running, timeout):
        order = slowest_first(job, running)
        shown = order if len(order) <= _MOST_STACKS else [order[0], order[-1]]
        cause = f"fell behind, and the job made no progress for {timeout:g} s (the stall_timeout)"
        yield EndJob(order[0].number, order[0].host, cause, stacks=tuple(rank.number for rank in shown))


def slowest_first(job: JobState, ranks: Iterable[RankState]) -> list[RankState]:
    """First come unresponsive ranks, then those that aren't waiting, then those that are least far."""

    def how_far(rank: RankState) -> tuple[int, ...]:
        beat, is_responsive = rank.heartbeat, job.now - rank.heard_at < _SECONDS_UNTIL_UNRESPONSIVE
        is_waiting = beat.waited > 0 and not rank.run.has_steps
        return is_responsive, is_waiting, rank.run.run, beat.collectives, beat.progress

    return sorted(ranks, key=how_far)


def _is_any_waiting(ranks: list[RankState], seconds: float) -> bool:
    """With NCCL a rank doesn't wait in the collective itself, but it is then ahead in their count."""
    counts = {rank.heartbeat.collectives for rank in ranks if rank.heartbeat.is_asynchronous}
    return len(counts) > 1 or any(rank.heartbeat.waited > seconds for rank in ranks)
