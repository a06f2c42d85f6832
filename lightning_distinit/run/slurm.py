"""What we ask of Slurm itself: the job's end time, and a requeue."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable

_SECONDS_AHEAD = 60.0
_SECONDS_FOR_COMMAND = 60.0


def job_name() -> str | None:
    """What ``scontrol`` calls this job. An array's own id would stand for all of its tasks."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    name = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")
    return name if re.fullmatch(r"[0-9]+(_[0-9]+)?", name) else None


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")


def requeue(job: str) -> str | None:
    """Returns why it failed, if it did."""
    try:
        done = _run(["scontrol", "requeue", job])
    except FileNotFoundError:
        return "scontrol is not on the PATH"
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    # Slurm signals the job as it requeues it, and so may end scontrol before that has heard the answer.
    return f"scontrol said: {done.stderr.strip() or done.returncode}" if done.returncode > 0 else None


def watch_time_limit(is_over: threading.Event, warn: Callable[[], None]) -> None:
    """Call ``warn`` a minute before ``SLURM_JOB_END_TIME``, or halfway there if that is later."""
    text, job = os.environ.get("SLURM_JOB_END_TIME", ""), job_name()
    if not re.fullmatch(r"[0-9]{1,12}", text) or int(text) <= time.time():
        return

    def watch() -> None:
        # The variable stays as it is when an administrator extends the job.
        end, reported = float(text), _reported_end(job)
        margin = min(_SECONDS_AHEAD, (end - time.time()) / 2)
        while not is_over.wait(min(threading.TIMEOUT_MAX, max(0.0, end - margin - time.time()))):
            latest = _reported_end(job) if reported else None
            if not reported or not latest or latest <= reported:
                warn()
                return
            end, reported = end + latest - reported, latest

    threading.Thread(target=watch, name="distinit-time-limit", daemon=True).start()


def _reported_end(job: str | None) -> float | None:
    try:
        answer = _run(["squeue", "--noheader", "--format=%e", f"--jobs={job}"], timeout=5).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return None
    return float(answer) if answer.isdecimal() else float("inf") if answer in ("NONE", "Unknown") else None


def _run(command: list[str], timeout: float = _SECONDS_FOR_COMMAND) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )
