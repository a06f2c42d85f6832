"""What follows from a rank's exit, death or exception."""

from collections.abc import Iterator

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import (
    STOPPED_STATUS,
    ExitAllowed,
    Exited,
    Exiting,
    Failed,
    JobFinished,
    Message,
    Raised,
    RaiseVerdict,
    SendHeartbeats,
    Verdict,
)
from lightning_distinit.monitor.state import JobState, RankState


def rank_failed(job: JobState) -> Iterator[Message]:
    """End the job when a rank has failed, or has exited with an error outside an agreed stop."""
    for number, ending in job.endings.items():
        rank = job.ranks[number]
        if isinstance(ending, Failed):
            end = job.end(number, ending.kind, ending.cause, ending.status)
            yield Verdict(end) if rank.is_aborted else end
        elif not _is_orderly(rank, ending):
            raised = rank.exception.text if rank.exception else ""
            after = f" after {raised}" if raised and not raised.startswith("SystemExit") else ""
            yield job.end(number, "exit", f"exited with status {ending.status}{after}")


def rank_exited(job: JobState) -> Iterator[Message]:
    """Announce that a rank is exiting, let it go if its status is in order, and say when all have gone."""
    if job.is_any_exiting and not job.has_announced_exit:
        yield Exiting()
    leaving = [
        n for n, end in job.endings.items() if isinstance(end, Exited) and _is_orderly(job.ranks[n], end)
    ]
    yield from map(ExitAllowed, leaving)
    if leaving and len(leaving) == len(job.ranks):
        yield JobFinished()


def ranks_raised(job: JobState) -> Iterator[Message]:
    """Say whether all ranks have raised at one place. Only then can their exception hooks use collectives."""
    for run in job.first_raised_at.keys() - job.raised_together.keys():
        ranks = job.ranks.values()
        raised = [rank.exception.collectives for rank in ranks if rank.exception and rank.run.run == run]
        is_late = job.now - job.first_raised_at[run] > deadlines.RAISE_TOGETHER
        if len(raised) == len(ranks):
            yield RaiseVerdict(run, together=len(set(raised)) == 1 and len(ranks) == job.world_size)
        elif not raised or is_late or any(_has_gone_past(rank, run, raised[0]) for rank in ranks):
            yield RaiseVerdict(run, together=False)
        if not job.has_asked_for_heartbeats:
            yield SendHeartbeats()


def raised_alone(job: JobState) -> Iterator[Message]:
    """End the job when a rank has left the run with an exception, and another can't go on without it."""
    if all(job.raised_together.values()):
        return
    judged = set()  # Ranks that have raised alike hold up the same ranks.
    for rank in job.ranks.values():
        raised = rank.exception
        if raised is None or job.raised_together.get(rank.run.run, True):
            continue
        kind = (rank.run.run, raised.collectives, rank.is_in_run and _is_stuck(job, rank, raised))
        if job.now - rank.handling_since > deadlines.HANDLE_ALONE and kind not in judged:
            judged.add(kind)
            if _holds_up_others(job, rank, raised):
                yield job.end(
                    rank.number,
                    "interrupt" if job.is_interrupted else "exception",
                    f"raised {raised.text}",
                    traceback=raised.traceback,
                )


def _is_orderly(rank: RankState, exited: Exited) -> bool:
    return exited.status == 0 or (exited.status == STOPPED_STATUS and rank.stopped_in is not None)


def _has_gone_past(rank: RankState, run: int, collectives: int) -> bool:
    """Whether it is too late for this rank to raise where another has."""
    if rank.run.run != run:
        return rank.run.run > run
    return not rank.exception and (not rank.is_in_run or rank.heartbeat.collectives > collectives)


def _holds_up_others(job: JobState, rank: RankState, raised: Raised) -> bool:
    """Whether the exception has left some rank in a collective that can't complete."""
    peers = [peer for peer in job.ranks.values() if peer.is_in_run and peer.run.run == rank.run.run]
    if rank.is_in_run and _is_stuck(job, rank, raised):  # One of its exception hooks has begun a collective.
        return any(not peer.exception or peer.exception.collectives != raised.collectives for peer in peers)
    return any(not peer.exception and _is_stuck(job, peer, raised) for peer in peers)


def _is_stuck(job: JobState, rank: RankState, raised: Raised) -> bool:
    is_past = rank.heartbeat.collectives > raised.collectives
    return is_past and job.now - rank.moved_at > deadlines.COLLECTIVE + job.lag and not rank.is_excused
