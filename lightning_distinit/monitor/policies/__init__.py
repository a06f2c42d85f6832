"""The rules by which the coordinator acts. Each is a pure function from a ``JobState`` to commands.

A job is ended only on evidence: a rank's own report, its exit, a closed connection, or ranks that wait for
one that can't come. Time alone ends a job only if the user has set ``stall_timeout``.
"""

from collections.abc import Callable, Iterable, Iterator

from lightning_distinit.monitor.messages import Message
from lightning_distinit.monitor.policies import failure, network, stall, stop
from lightning_distinit.monitor.state import JobState

Policy = Callable[[JobState], Iterator[Message]]

#: In order: where two would end the job, the first names the cause.
POLICIES: tuple[Policy, ...] = (
    failure.rank_failed,
    failure.rank_exited,
    failure.ranks_raised,
    failure.raised_alone,
    stop.agree_on_point,
    stop.stop_delayed,
    stop.stop_deadlocked,
    network.host_silent,
    network.outage_stalls_job,
    stall.no_progress,
)


def decide(job: JobState, policies: Iterable[Policy] = POLICIES) -> Iterator[Message]:
    """The commands that are due, each already recorded on the job. After ``EndJob`` there are no more."""
    for policy in policies:
        for command in list(policy(job)):
            if job.failure:
                return
            job.record(command)
            yield command
