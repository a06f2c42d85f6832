"""How the ranks agree on one point at which to stop, without a collective.

Each rank reports how far it has come, and waits at its next stopping point. All then go on to the first point
that none of them has passed.
"""

from collections.abc import Iterator, Sequence

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import (
    STOPPED_STATUS,
    EndJob,
    Message,
    Position,
    ReportPosition,
    StopAt,
)
from lightning_distinit.monitor.policies.stall import slowest_first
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
        yield StopAt(stop_point(positions), stop.asker.number, stop.asker.host, stop.request.reason)


def stop_overdue(job: JobState) -> Iterator[Message]:
    """End the job when a rank doesn't reach the point in time, or the checkpoint there takes too long."""
    stop, ranks = job.stop, job.ranks.values()
    if stop is None:
        return
    if late := [rank for rank in ranks if rank.stopped_in is None]:
        step = max(rank.position.step_seconds if rank.position else 0.0 for rank in ranks)
        deadline = stop.requested_at + stop.request.grace_period + min(deadlines.SLOW_STEPS, 2 * step)
        problem = f"rank {slowest_first(job, late)[0].number} reached no step boundary"
    else:
        deadline, problem = stop.reached_at + deadlines.SAVE, "the ranks did not finish saving"
    if job.now > deadline and (late or any(rank.is_in_run for rank in ranks)):
        cause = f"{stop.request.reason}, and {problem} in time"
        yield EndJob(stop.asker.number, stop.asker.host, cause, STOPPED_STATUS)


def stop_point(positions: Sequence[Position]) -> tuple[int, ...]:
    """The first point that no rank has passed and that all will come to.

    All ranks pass the same step boundaries. The batches of an evaluation lie between two boundaries, and
    ranks may have different numbers of them.
    """
    run, boundary, batch = max(position.point for position in positions)
    if all(position.point[:2] == (run, boundary) and batch < position.batches for position in positions):
        return run, boundary, batch + 1
    return run, boundary + 1, 0
