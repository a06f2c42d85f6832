"""The rules by which the coordinator acts. Each is a pure function from a ``JobState`` to commands.

A job is ended only on evidence: a rank's own report, its exit, a closed connection, or ranks that wait for
what can't come. Time alone ends a job only if the user has set ``stall_timeout``.
"""

from collections.abc import Callable, Iterable, Iterator

from lightning_distinit.monitor.messages import EndJob, Message, Noted, Verdict
from lightning_distinit.monitor.policies import deadlock, failure, network, stall, stop, straggler
from lightning_distinit.monitor.state import JobState

Policy = Callable[[JobState], Iterator[Message]]

#: In order: where two would end the job, the first names the cause.
POLICIES: tuple[Policy, ...] = (
    straggler.slow_ranks,
    stall.stuck_job_interrupted,
    failure.rank_failed,
    failure.rank_exited,
    failure.ranks_raised,
    failure.raised_alone,
    deadlock.ranks_deadlocked,
    deadlock.rank_0_awaited,
    stop.agree_on_point,
    stop.stop_delayed,
    stop.stop_deadlocked,
    network.host_silent,
    network.outage_stalls_job,
    stall.no_progress,
    stall.stall_ended,
    stall.stall_reported,
)


def decide(job: JobState, policies: Iterable[Policy] = POLICIES) -> Iterator[Message]:
    """The commands that are due, each already recorded on the job. After ``EndJob`` there are no more."""
    for policy in policies:
        if job.verdict is None:
            yield from _apply(policy, job)
    if job.verdict is not None:
        yield from _apply(deadlock.explain_verdict, job)


def _apply(policy: Policy, job: JobState) -> Iterator[Message]:
    for command in [] if job.failure else list(policy(job)):
        job.record(command)
        if not isinstance(command, Noted | Verdict):
            yield command
        if isinstance(command, EndJob | Verdict):
            return
