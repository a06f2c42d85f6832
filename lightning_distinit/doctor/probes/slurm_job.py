"""Reads what Slurm would do to this job when its time is up. It only asks, and sends no signal."""

import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_distinit.doctor import privacy, signal_option
from lightning_distinit.launch.process import inspect_process, read_proc
from lightning_distinit.run import slurm

_SECONDS_FOR_SCONTROL = 15.0
_LAST_SIGNAL = 31
_KNOWN_AS = {"pt_elastic": "torchrun", "slurm_script": "the batch script"}


def own_job() -> str | None:
    """The job, if Slurm has started this process or an ancestor. salloc's shell gets no signal from it."""
    return slurm.job_name() if "SLURM_TASK_PID" in os.environ else None


def signal_path(*, is_spawned: bool) -> dict[str, Any]:
    """The programs from Slurm's task down to this rank. A container may hide them."""
    process = inspect_process(os.environ)
    if (task := process.task) is None:
        return {}
    lineage = [process.pid, *(ancestor.pid for ancestor in process.ancestors)]
    wrappers: dict[str, list[int]] = {}
    # The doctor that has started this rank stands for the script, which would be a rank itself.
    for ancestor in process.ancestors[is_spawned : lineage.index(task.pid)]:
        name, survived = _KNOWN_AS.get(ancestor.name, ancestor.name), survived_signals(ancestor.pid)
        wrappers[name] = [one for one in wrappers.get(name, survived) if one in survived]
    is_batch_script = task.name == "slurm_script" or task.parent_title.endswith(".batch]")
    return {"wrappers": wrappers, "is_in_step": not is_batch_script}


def survived_signals(pid: int) -> list[int]:
    """The signals that a process handles, ignores or blocks. All, if that can't be told."""
    masks = re.findall(r"^Sig(?:Blk|Ign|Cgt):\s*([0-9a-f]+)", read_proc(pid, "status"), re.MULTILINE)
    # While a process is in sigwait(), no mask shows the signals that it waits for.
    is_unknown = not masks or "sigtimedwait" in read_proc(pid, "wchan")
    numbers = range(1, _LAST_SIGNAL + 1)
    return [n for n in numbers if is_unknown or any(int(mask, 16) >> (n - 1) & 1 for mask in masks)]


def ask_slurm(job: str) -> Iterator[dict[str, Any]]:
    """Yield each answer as it comes, because a busy controller may take long."""
    yield {"slurm_job": job} | _time_limit()
    text, problem = slurm.scontrol("show", "job", job, timeout=_SECONDS_FOR_SCONTROL)
    if problem:
        yield {"scontrol_error": privacy.redact(" ".join(problem.split()))}
        return
    fields = parse_job(text)
    yield fields
    if fields.get("is_batch_job"):
        yield _signal(job)
    config, _ = slurm.scontrol("show", "config", timeout=_SECONDS_FOR_SCONTROL)
    if match := re.search(r"^KillWait\s*= ([0-9]+)", config, re.MULTILINE):
        yield {"kill_wait_s": int(match[1])}


def parse_job(text: str) -> dict[str, Any]:
    """Match from the start of a line, because the job's name and comment may hold any words."""
    fields: dict[str, Any] = {}
    if match := re.search(r"^ +Requeue=([0-9]+) .*\bBatchFlag=([0-9]+)", text, re.MULTILINE):
        fields = {"may_requeue": match[1] != "0", "is_batch_job": match[2] != "0"}
    if match := re.search(r"^ +StartTime=([0-9]+) EndTime=([0-9]+) ", text, re.MULTILINE):
        fields |= {} if "TimeLimit=UNLIMITED" in text else {"time_limit_s": int(match[2]) - int(match[1])}
    return fields


def _time_limit() -> dict[str, Any]:
    end = slurm.end_time()
    if end is None:
        return {"time_limit_error": "SLURM_JOB_END_TIME is not set, and squeue gave no end time"}
    if end == math.inf:
        return {"has_time_limit": False}
    if (left := end - time.time()) <= 0:
        return {"time_limit_error": f"by this node's clock, the job's end was {-left:,.0f} s ago"}
    return {"has_time_limit": True, "seconds_left": int(left)}


def _signal(job: str) -> dict[str, Any]:
    """Slurm reports no job's ``--signal``, so one that was on sbatch's command line can't be seen."""
    text = os.environ.get("SBATCH_SIGNAL") or signal_option.find_in_script(
        slurm.scontrol("write", "batch_script", job, "-", timeout=_SECONDS_FOR_SCONTROL)[0]
    )
    if (option := signal_option.SignalOption.parse(text)) is None:
        return {}
    shell = _batch_shell() if option.is_for_batch_shell else None
    return {"signal_option": text, "batch_shell_signals": survived_signals(shell) if shell else None}


def _batch_shell() -> int | None:
    """The batch script's process, if that is on this node."""
    title = f"slurmstepd: [{os.environ['SLURM_JOB_ID']}.batch]"
    for path in Path("/proc").glob("[0-9]*"):
        parent = re.search(r"^PPid:\s*([0-9]+)", read_proc(path.name, "status"), re.MULTILINE)
        if parent and read_proc(parent[1], "cmdline").startswith(title):
            return int(path.name)
    return None
