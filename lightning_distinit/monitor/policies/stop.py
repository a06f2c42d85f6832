"""How the ranks agree on one point at which to stop, without a collective.

Each rank reports how far it has come, and waits at its next stopping point. All then go on to the first point
that none of them has passed.
"""

from collections.abc import Iterator, Sequence

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import (
    STOPPED_STATUS,
    Message,
    Notice,
    Position,
    ReportPosition,
    StopAt,
    Verdict,
)
from lightning_distinit.monitor.policies.stall import slowest
from lightning_distinit.monitor.state import JobState


def agree_on_point(job: JobState) -> Iterator[Message]:
    """Ask all ranks for their positions, and name the point once all have answered."""
    stop = job.stop
    if stop is None or stop.point is not None:
        return
    positions = [rank.position for rank in job.ranks.values() if rank.position]
    if not stop.is_announced:
        yield ReportPosition()
    elif positions and len(positions) == len(job.ranks):
        yield StopAt(stop_point(positions), stop.asker.number, stop.asker.host, stop.reason)


def stop_delayed(job: JobState) -> Iterator[Message]:
    """Say which rank the stop is waiting for. A rank that is still working has no deadline of ours."""
    stop = job.stop
    if stop is None or job.now - stop.requested_at <= deadlines.STOP_NOTICE:
        return
    late, topic = (
        [rank for rank in job.ranks.values() if rank.stopped_in is None],
        f"stop {stop.requested_at}",
    )
    if topic not in job.said and any(rank.is_in_run for rank in late):
        last = slowest(job, late)
        text = (
            f"rank {stop.asker.number} {stop.reason} {deadlines.STOP_NOTICE:g} s ago, and the job is still"
            f" waiting for rank {last.number} on {last.host} to finish its step. SIGKILL ends it at once."
        )
        yield Notice(min(job.ranks), text, topic)


def stop_deadlocked(job: JobState) -> Iterator[Message]:
    """End the job when the stop can never be reached, because all ranks wait in different collectives.

    This needs no record of collectives, so it also holds where ``ranks_deadlocked`` can prove nothing.
    """
    stop, ranks = job.stop, job.ranks.values()
    if stop is None or not all(rank.heartbeat.idle > deadlines.DEADLOCK for rank in ranks):
        return
    if any(rank.is_excused for rank in ranks) or all(rank.stopped_in is not None for rank in ranks):
        return  # One rank may be waiting for the disk, and the others for that rank.
    if len({(rank.heartbeat.call, rank.heartbeat.collectives) for rank in ranks}) > 1:
        cause = f"{stop.reason}, but the ranks can't stop: they are waiting in different collectives"
        yield Verdict(job.end(stop.asker.number, "deadlock", cause, STOPPED_STATUS))


def stop_point(positions: Sequence[Position]) -> tuple[int, ...]:
    """The first point that no rank has passed and that all will come to.

    All ranks pass the same step boundaries. The batches of an evaluation lie between two boundaries, and
    ranks may have different numbers of them.
    """
    run, boundary, batch = max(position.point for position in positions)
    if all(position.point[:2] == (run, boundary) and batch < position.batches for position in positions):
        return run, boundary, batch + 1
    return run, boundary + 1, 0
