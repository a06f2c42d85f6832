"""What follows when some ranks are slower than the others."""

from collections.abc import Iterator

from lightning_distinit.errors import few
from lightning_distinit.monitor.messages import Message, Noted, Notice
from lightning_distinit.monitor.state import JobState
from lightning_distinit.ranges import name_ranks


def slow_ranks(job: JobState) -> Iterator[Message]:
    """Name each slow rank once."""
    if not job.step_times.named or (topic := f"{len(job.step_times.named)} slow") in job.said:
        return
    new = [slow for rank, slow in job.step_times.named.items() if f"slow {rank}" not in job.said]
    host_of = {rank.number: rank.host for rank in job.all_ranks()}
    hosts = list(dict.fromkeys(host_of[slow.rank] for slow in new))
    worst = max(new, key=lambda slow: slow.delay)
    who = f"{name_ranks(slow.rank for slow in new)} on {few(hosts)}"
    figures = (
        f"In each step of {1000 * worst.step_time:.1f} ms, the others wait {1000 * worst.delay:.1f} ms"
        f" ({worst.delay / worst.step_time:.0%}) for rank {worst.rank}"
    )
    if worst.is_in_data:  # Workers load ahead, so a loader that is only a little slower takes all the blame.
        text = (
            f"the job is limited by data loading, most of all for {who}. {figures} to get its batch. Give"
            " every rank's loader more workers. If that doesn't help, check this rank's disk and its share of"
            " the data."
        )
    else:
        text = (
            f"{who} {'are' if len(new) > 1 else 'is'} slow. {figures}, which spends that time computing."
            " Check its GPU, other programs on its cores, and work that only this rank does."
        )
    yield Notice(job.speaker, text, topic)
    yield from (Noted(f"slow {slow.rank}") for slow in new)
