"""What we ask of Slurm itself: which job this is, its end time, and a requeue.

A job inherits the ``SLURM_ARRAY_*`` variables and ``SLURM_RESTART_COUNT`` from a job that submits it.
"""

import logging
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable

_log = logging.getLogger("lightning_distinit")
#: How long before its time limit a job stops by itself.
SECONDS_AHEAD = 60.0
_SECONDS_FOR_COMMAND = 60.0


def job_name() -> str | None:
    """What ``scontrol`` calls this job. One task has its array's id, which alone would stand for them all."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if job == os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = _array_task() or job
    return job if _is_name(job) else None


def display_name(job: str) -> str:
    """The job as ``squeue`` shows it, which for an array's task is ``ARRAY_TASK``."""
    task = _array_task()
    return task if task and task != job and _ask(job, "--format=%i") != job else job


def restart_count() -> int:
    text = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def was_requeued(job: str) -> bool:
    """Slower than ``restart_count``, but not misled by an inherited count."""
    return restart_count() > 0 and _ask(job, "--Format=RestartCnt") != "0"


def requeue(job: str) -> str | None:
    """Returns why it failed, if it did."""
    return scontrol("requeue", job)[1]


def scontrol(*arguments: str, timeout: float = _SECONDS_FOR_COMMAND) -> tuple[str, str | None]:
    """What it printed, and why it failed, if it did."""
    try:
        done = _run(["scontrol", *arguments], timeout)
    except FileNotFoundError:
        return "", "scontrol is not on the PATH"
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", str(error)
    # Slurm signals the job as it requeues it, and so may end scontrol before that has heard the answer.
    has_failed = done.returncode > 0
    return done.stdout, f"scontrol said: {done.stderr.strip() or done.returncode}" if has_failed else None


def end_time() -> float | None:
    """The end that ``watch_time_limit`` would go by. It is infinite if the job has no limit."""
    return _given_end() or _reported_end(job_name())


def watch_time_limit(is_over: threading.Event, warn: Callable[[], None]) -> None:
    """Call ``warn`` a minute before the job's time limit, or halfway there if that is later."""
    given, job = _given_end(), job_name()
    # submitit has Slurm signal the job ahead of its limit. An earlier stop would keep it from requeueing.
    if not (job or given) or os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
        return

    def watch() -> None:
        # Slurm 22.05 doesn't set the variable, and it stays as it is when an administrator extends the job.
        reported = _reported_end(job)
        if (end := given or reported) is None:
            _log.warning(
                "lightning-distinit: The job can't stop ahead of its time limit: SLURM_JOB_END_TIME is not"
                " set, and squeue gave no end time. Use sbatch --signal=TERM@120 to have Slurm stop it."
            )
        if end is None or end <= time.time():
            return
        margin = min(SECONDS_AHEAD, (end - time.time()) / 2)
        while not is_over.wait(min(threading.TIMEOUT_MAX, max(0.0, end - margin - time.time()))):
            latest = _reported_end(job) if reported else None
            if not reported or not latest or latest <= reported:
                warn()
                return
            end, reported = end + latest - reported, latest

    threading.Thread(target=watch, name="distinit-time-limit", daemon=True).start()


def _array_task() -> str | None:
    name = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return name if _is_name(name) else None


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(_[0-9]+)?", text))


def _given_end() -> float | None:
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(text) if re.fullmatch(r"[0-9]{1,12}", text) else None


def _reported_end(job: str | None) -> float | None:
    answer = _ask(job, "--format=%e") if job else ""
    return float(answer) if answer.isdecimal() else float("inf") if answer in ("NONE", "Unknown") else None


def _ask(job: str, field: str) -> str:
    """One field of the job from ``squeue``, or nothing if that is missing, fails or takes long."""
    try:
        return _run(["squeue", "--noheader", field, f"--jobs={job}"], timeout=5).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _run(command: list[str], timeout: float) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=timeout,
    )
