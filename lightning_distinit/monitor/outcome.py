"""The job's outcome as one JSON object, which the coordinator writes if ``report_file`` is set."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from lightning_distinit.monitor.messages import Failed
from lightning_distinit.monitor.state import JobState

VERSION = 1
_PHASES = ("data", "computing", "waiting")
_SECONDS_TO_WRITE = 2.0


def outcome_of(job: JobState, start: dict[str, Any]) -> dict[str, Any]:
    """``start`` has the launch and each rank's placement, as rank 0 has described them."""
    steps = {rank.number: rank.step for rank in job.all_ranks() if rank.step >= 0}
    hosts = {rank.number: rank.host for rank in job.all_ranks()}
    totals = job.step_times.totals
    return {
        "version": VERSION,
        "status": _status(job),
        "launch": start["launch"],
        "last_step": max(steps.values(), default=None),
        "step_time": _step_time([sum(column) for column in zip(*totals.values(), strict=True)]),
        "ranks": [
            {
                "rank": rank,
                **place,
                "last_step": steps.get(rank),
                "step_time": _step_time(totals.get(rank, [])),
            }
            for rank, place in enumerate(start["placement"])
        ],
        "slow_ranks": [
            {
                "rank": rank,
                "host": hosts[rank],
                "delay": round(slow.delay, 6),
                "step_time": round(slow.step_time, 6),
                "phase": "data" if slow.is_in_data else "computing",
            }
            for rank, slow in job.step_times.named.items()
        ],
        "stalls": [json.loads(notice.details) for notice in job.reports if notice.topic != "ending"],
        "failure": _failure(job),
    }


class OutcomeFile:
    """Replaces the file in one step, from a thread: a filesystem that hangs must not stop the coordinator."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._writer: threading.Thread | None = None

    def write(self, job: JobState) -> None:
        if job.report_to is None or (self._writer and self._writer.is_alive()):
            return
        text = json.dumps(outcome_of(job, json.loads(job.report_to.start)))
        self._writer = threading.Thread(target=self._replace, args=(job.report_to.path, text), daemon=True)
        self._writer.start()
        self._writer.join(_SECONDS_TO_WRITE)

    def _replace(self, name: str, text: str) -> None:
        path = Path(os.path.realpath(name))
        draft = path.with_name(f".distinit-{os.getpid()}.json")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():  # A device or a pipe must stay what it is.
                path.write_text(text + "\n")
            else:
                draft.write_text(text + "\n")
                draft.replace(path)
        except OSError as error:
            self.problem = (
                f"report_file={name!r} can't be written ({error.strerror}). The job goes on without it."
            )


def _status(job: JobState) -> str:
    if job.failure:
        return "failed"
    if not job.is_finished:
        return "running"
    return (
        "stopped" if job.stop and any(rank.stopped_in is not None for rank in job.all_ranks()) else "finished"
    )


def _step_time(totals: list[int]) -> dict[str, float] | None:
    if not totals:
        return None
    windows, *sums = totals
    return {phase: round(total / windows / 1e6, 6) for phase, total in zip(_PHASES, sums, strict=True)}


def _failure(job: JobState) -> dict[str, Any] | None:
    if (failure := job.failure) is None:
        return None
    ending = job.endings.get(failure.rank)
    explained = [json.loads(notice.details) for notice in job.reports if notice.topic == "ending"]
    return {
        "kind": failure.kind,
        "message": failure.summary,
        "rank": failure.rank if failure.rank >= 0 else None,
        "host": failure.host or None,
        "stack": failure.traceback or (ending.stack if isinstance(ending, Failed) else "") or None,
        "advice": explained[0]["advice"] if explained else None,
        "groups": explained[0]["groups"] if explained else [],
    }
