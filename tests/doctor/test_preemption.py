"""The doctor's view of preemption. ``tests/cluster`` checks it against Slurm itself."""

import os
import signal
import subprocess
import time

import pytest

from lightning_distinit.doctor.diagnosis import diagnose
from lightning_distinit.doctor.probes import slurm_job
from lightning_distinit.doctor.render import summary
from lightning_distinit.doctor.signal_option import SignalOption, find_in_script
from tests.doctor.simulated import changed, healthy
from tests.support.processes import ROOT

USR1, TERM = signal.SIGUSR1, signal.SIGTERM
ALL = [0, 1, 2, 3]
JOB = changed(
    changed(healthy(["polaris"]), ALL, is_in_step=True, has_monitor=True),
    [0],
    slurm_job="77",
    is_batch_job=True,
    may_requeue=True,
    signal_option="USR1@120",
    time_limit_s=3600,
)
SHELL = {"wrappers": {"bash": [signal.SIGINT]}}
NO_SRUN = {"is_in_step": False, **SHELL}
TO_SHELL = {"signal_option": "B:USR1@120", "batch_shell_signals": []}

#: What rank 0 has heard from Slurm, what all ranks see, and the finding with some of its words.
CASES = {
    "as in the manual": ({}, {}, None, ""),
    "no signal": ({"signal_option": "", "may_requeue": False}, SHELL, None, ""),
    "no time limit": ({"signal_option": "USR1@5", "time_limit_s": None}, {}, None, ""),
    "only a stop": ({"signal_option": "TERM@30", "may_requeue": False}, {}, None, ""),
    "Lightning's usual signal": ({"signal_option": "SIGUSR1@90"}, {}, None, ""),
    "a wrapper with a trap": ({}, {"wrappers": {"bash": [USR1]}}, None, ""),
    "hidden processes": (TO_SHELL | {"batch_shell_signals": None}, {"is_in_step": None}, None, ""),
    "a batch script with a trap": (TO_SHELL | {"batch_shell_signals": [USR1]}, SHELL, None, ""),
    "a batch script with exec": (TO_SHELL, {"is_in_step": False}, None, ""),
    "a plain batch script": (TO_SHELL, {}, "signal-lost", "Leave out B:"),
    "a plain batch script without srun": (TO_SHELL, NO_SRUN, "signal-lost", "Leave out B:"),
    "no srun": ({}, NO_SRUN, "signal-lost", "Start the ranks with srun."),
    "a wrapper": ({}, SHELL, "signal-lost", "it would kill bash"),
    "a trap for another signal": (
        {"signal_option": "12"},
        {"wrappers": {"sh": [USR1]}},
        "signal-lost",
        "SIGUSR2",
    ),
    "a short job": ({"time_limit_s": 180}, {}, "signal-early", "Raise --time."),
    "a late signal": ({"signal_option": "R:USR1@30"}, {}, "signal-late", "--signal=R:USR1@120"),
    "--no-requeue": ({"may_requeue": False}, {}, "no-requeue", "#SBATCH --requeue"),
    "no scontrol": ({"scontrol_error": "it is missing"}, {}, "no-scontrol", "job 77: it is missing."),
    "no squeue": ({"time_limit_error": "no answer"}, {}, "unknown-time-limit", "--signal=TERM@120"),
}


@pytest.mark.parametrize(("from_slurm", "on_all", "name", "words"), CASES.values(), ids=CASES)
def test_only_what_defeats_preemption_is_a_finding(from_slurm, on_all, name, words):
    diagnosis = diagnose(changed(changed(JOB, [0], **from_slurm), ALL, **on_all))
    assert ([finding.id for finding in diagnosis.findings], diagnosis.status) == ([name] if name else [], 0)
    for finding in diagnosis.findings:
        assert words in f"{finding.seen} {finding.fix}"
        assert f"`{name}`" in (ROOT / "docs/doctor.md").read_text()


def test_what_is_no_finding_is_still_shown():
    def shown(**changes):
        return dict(summary.sections(changed(JOB, [0], **changes))["Preemption"])

    lines = shown(signal_option="", may_requeue=False, seconds_left=3599, **SHELL)
    assert lines["wrappers"] == "SIGTERM would kill bash; SIGUSR1 would kill bash"
    assert (lines["time limit"], lines["requeue"]) == ("0:59:59 left", "not allowed without --requeue")
    assert lines["signal"].startswith("none in the batch script")
    assert "requeue_signal='SIGUSR2'" in shown(signal_option="USR2")["signal"]
    assert "only sbatch's jobs" in shown(is_batch_job=False)["requeue"]
    assert list(shown(slurm_job="")) == ["failure guard"]


@pytest.mark.parametrize(
    ("script", "option"),
    [
        ("#!/bin/sh\n\n# A comment\n#SBATCH --signal=USR1@120  # why", (USR1, 120, False)),
        ("#SBATCH -N2 --signal 'B:sigterm'", (TERM, 60, True)),
        ("#SBATCH --signal=USR2\n#SBATCH --sig=RB:15@5", (TERM, 5, True)),
        ("#SBATCH --signal=USR1\n#SBATCH hetjob\n#SBATCH --signal=TERM", (USR1, 60, False)),
        ("##SBATCH --signal=USR1\n #SBATCH --signal=USR1\n#SBATCH -N2 # --signal=USR1", None),
        ("module load x\n#SBATCH --signal=USR1", None),
        ("#SBATCH --comment='a --signal=USR1'\n#SBATCH --comment=it's", None),
        ("#SBATCH --signal=$(reboot)", None),
        ("#SBATCH --signal=999", None),
        ("#SBATCH --signal", None),
    ],
)
def test_the_signal_is_read_from_a_batch_script(script, option):
    assert SignalOption.parse(find_in_script(script)) == (option and SignalOption(*option))


def test_a_jobs_name_is_not_taken_for_its_fields():
    text = """JobId=1 JobName=a Requeue=0 BatchFlag=0
   Requeue=1 Restarts=0 BatchFlag=2 Reboot=0 ExitCode=0:0
   StartTime=1798585942 EndTime=1798586542 Deadline=N/A
"""
    assert slurm_job.parse_job(text) == {"may_requeue": True, "is_batch_job": True, "time_limit_s": 600}
    assert slurm_job.parse_job("") == {}


@pytest.mark.parametrize(("trap", "survives"), [(":", False), ("trap : USR1", True), ("trap '' USR1", True)])
def test_whether_a_wrapper_survives_is_foreseen_rightly(trap, survives):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-c", f"{trap}; echo; read; exit 0"], **pipes) as shell:
        shell.stdout.readline()
        assert (USR1 in slurm_job.survived_signals(shell.pid)) == survives
        shell.send_signal(USR1)
    assert shell.returncode == (0 if survives else -USR1)


def test_the_wrappers_reach_from_slurms_task_to_the_rank(monkeypatch):
    def wrappers(task, *, is_spawned=False):
        monkeypatch.setenv("SLURM_TASK_PID", str(task))
        return slurm_job.signal_path(is_spawned=is_spawned).get("wrappers")

    assert wrappers(os.getpid()) == wrappers(os.getppid(), is_spawned=True) == {}
    assert len(wrappers(os.getppid())) == 1
    assert wrappers(1) is None


def test_a_missing_scontrol_and_an_end_in_the_past_are_told(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) - 100))
    first, second = slurm_job.ask_slurm("77")
    assert "the job's end was" in first["time_limit_error"]
    assert second == {"scontrol_error": "scontrol is not on the PATH"}
