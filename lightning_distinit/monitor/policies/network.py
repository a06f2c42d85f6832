"""What follows when a host stops answering. Its link may come back, and the job may not even need it."""

from collections.abc import Iterator

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import JobFinished, Message, Notice, SendHeartbeats
from lightning_distinit.monitor.state import JobState, RankState


def host_silent(job: JobState) -> Iterator[Message]:
    """Name each host that has gone silent, once for each outage."""
    silent, reachable = _split(job)
    hosts = {rank.host: rank for rank in reversed(silent)}
    for host, rank in hosts.items() if reachable else ():
        if (topic := f"{host} silent since {rank.silent_since}") not in job.said:
            text = (
                f"{host} (rank {rank.number}) has not answered for {deadlines.SILENCE:g} s: a node or link"
                f" may be down. The job ends after {_limit(reachable):g} s without progress."
            )
            yield SendHeartbeats()
            yield Notice(reachable[0].number, text, topic)


def outage_stalls_job(job: JobState) -> Iterator[Message]:
    """End the job when a host is silent, and the other ranks have made no progress for a long time too."""
    silent, reachable = _split(job)
    if not silent or job.now - job.moved_at <= _limit(reachable):
        return
    if not reachable:
        if not job.is_finished:
            yield JobFinished()  # Some rank may be waiting to exit last.
    elif not any(_works_on_alone(rank) for rank in reachable):
        cause = (
            f"can't be reached from {reachable[0].host}: a node or link is down, and the job made no progress"
            f" for {_limit(reachable):g} s"
        )
        yield job.end(silent[0].number, "network", cause)


def _split(job: JobState) -> tuple[list[RankState], list[RankState]]:
    silent = [rank for rank in job.ranks.values() if rank.silent_since is not None]
    reachable = [rank for rank in job.ranks.values() if rank.silent_since is None] if silent else []
    return sorted(silent, key=lambda rank: rank.number), sorted(reachable, key=lambda rank: rank.number)


def _limit(ranks: list[RankState]) -> float:
    return max((rank.run.stall_timeout for rank in ranks), default=0.0) or deadlines.OUTAGE


def _works_on_alone(rank: RankState) -> bool:
    """After its last run, or with its group destroyed, a rank shows no progress and needs nobody."""
    is_done = rank.run.run > 0 or rank.heartbeat.collectives == 0
    return is_done and not rank.is_in_run and not rank.heartbeat.waited
