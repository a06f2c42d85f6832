"""The rules by which the coordinator acts. Each is a pure function from a ``JobState`` to commands.

Silence is never taken for death. A job fails only on a rank's own report, its exit or a closed connection, or
at a deadline that began with an exception, a signal or the user's ``stall_timeout``.
"""

from collections.abc import Callable, Iterator

from lightning_distinit.monitor.messages import Message
from lightning_distinit.monitor.policies import failure, stall, stop
from lightning_distinit.monitor.state import JobState

Policy = Callable[[JobState], Iterator[Message]]

#: In order: where two would end the job, the first names the cause.
POLICIES: tuple[Policy, ...] = (
    failure.rank_failed,
    failure.rank_exited,
    failure.ranks_raised,
    failure.raised_alone,
    stop.agree_on_point,
    stop.stop_overdue,
    stall.no_progress,
)


def decide(job: JobState) -> Iterator[Message]:
    """The commands that are due, each already recorded on the job. After ``EndJob`` there are no more."""
    for policy in POLICIES:
        for command in list(policy(job)):
            if job.failure:
                return
            job.record(command)
            yield command
