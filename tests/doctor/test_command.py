"""The command, as real processes, with each fault planted from outside."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lightning_distinit.cli import main
from lightning_distinit.doctor import spawn
from lightning_distinit.launch import detect
from lightning_distinit.launch.process import Process
from tests.doctor import doctor_script
from tests.doctor.reading import findings, the_report
from tests.support.forked import bare_ranks, slurm_ranks
from tests.support.platforms import sagemaker
from tests.support.processes import carrying, clean_environment, free_port, run, run_together, tagged
from tests.support.requirements import needs_named_gloo_threads
from tests.support.scripts import python
from tests.support.zygote import without_python

pytestmark = pytest.mark.timeout(120)
DOCTOR = [sys.executable, "-m", "lightning_distinit", "doctor"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


class Ranks:
    """Ranks that were started by hand, and share one output."""

    def __init__(self, zygote, folder):
        self.zygote, self.folder, self.pids = zygote, folder, []

    def start(self, environments, *options, first=None):
        command = without_python(python(doctor_script.run, first, ["--json", *map(str, options)]))
        for environment in environments:
            self.pids.append(
                self.zygote.start(command, environment | NO_GPU, self.folder / "log", self.folder)
            )

    def await_group(self, rank):
        threads = Path(f"/proc/{self.pids[rank]}/task")
        while True:
            with suppress(FileNotFoundError, ProcessLookupError):
                if any(path.read_text() == "gloo_tcp_loop\n" for path in threads.glob("*/comm")):
                    return
            assert self.is_running(rank), self.output
            time.sleep(0.002)

    def is_running(self, rank):
        return self.pids[rank] not in self.zygote.statuses

    def finish(self, status, ranks=None):
        ranks = range(len(self.pids)) if ranks is None else ranks
        while any(map(self.is_running, ranks)):
            time.sleep(0.02)
        assert {self.zygote.statuses[self.pids[rank]] for rank in ranks} == {status}, self.output
        assert "Traceback" not in self.output
        return the_report(self.output)

    @property
    def output(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def ranks(zygote, tmp_path):
    with tagged() as tag:
        ranks = Ranks(zygote, tmp_path)
        start = ranks.start
        ranks.start = lambda launches, *more, **named: start([env | tag for env in launches], *more, **named)
        yield ranks
        for rank, pid in enumerate(ranks.pids):
            if ranks.is_running(rank):
                os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 10
        while carrying(tag) and time.monotonic() < deadline:
            time.sleep(0.05)


@contextmanager
def terminal():
    ours, theirs = pty.openpty()
    try:
        yield ours, theirs
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_healthy_machine_gets_no_warning_and_a_terminal_gets_progress(tmp_path):
    (tmp_path / "lightning.py").write_text("raise SystemExit('Lightning was imported')")
    secrets = {"HF_TOKEN": "swordfish", "NCCL_AUTH": "swordfish", "NCCL_PLUGIN_URL": "swordfish"}
    with terminal() as (screen, stderr), tagged() as tag:
        environment = clean_environment(**NO_GPU, **secrets, **tag)
        environment["PYTHONPATH"] += os.pathsep + str(tmp_path)
        command = [*DOCTOR, "--ranks", "2", "--html", tmp_path / "page.html"]
        finished = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True, timeout=100
        )
        progress = os.read(screen, 65536).decode()
    assert finished.returncode == 0, finished.stdout + progress
    shares = re.search(r"core share +([0-9.]+) %(?: \(median; ([0-9.]+))?", finished.stdout)
    is_busy = "WARNING partial-core" in finished.stdout and float(shares[2] or shares[1]) <= 60
    verdict = "1 warning" if is_busy else "no findings"
    assert finished.stdout.endswith(f"Training would work: {verdict}.\n"), finished.stdout
    for words in (
        "all ranks reached the coordinator",
        "2 of 2 ranks",
        "sums right",
        "Lightning 2.",
        "One mark for each core",
    ):
        assert words in finished.stdout
    assert "\rdistinit doctor: timing computation" in progress
    assert "\n" not in progress
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page
    assert "swordfish" not in page + finished.stdout


def test_one_process_with_a_low_file_limit_and_a_page_that_cannot_be_written(ranks):
    ranks.start([{}], "--html", "/dev/full", first=doctor_script.allow_few_files)
    assert findings(ranks.finish(2)) == [("few-files", [0])]
    assert "--html is '/dev/full', which can't be written" in ranks.output


@pytest.mark.slow
def test_overlapping_masks_a_differing_variable_and_a_peer_that_sends_other_numbers(ranks):
    first, second = bare_ranks(2)
    ranks.start(
        [first, second | {"NCCL_ALGO": "Tree"}], first=doctor_script.share_a_core_and_send_other_numbers
    )
    expected = [("wrong-sum", [0, 1]), ("variable-differs", [1]), ("shared-cores", [0, 1])]
    assert findings(ranks.finish(1)) == expected


@pytest.mark.slow
@needs_named_gloo_threads
def test_a_slowed_rank_is_named(ranks):
    ranks.start(bare_ranks(2))
    ranks.await_group(1)
    with suppress(ProcessLookupError):
        while ranks.is_running(1):
            os.kill(ranks.pids[1], signal.SIGCONT)
            time.sleep(0.002)
            os.kill(ranks.pids[1], signal.SIGSTOP)
            time.sleep(0.04)
    assert findings(ranks.finish(0)) == [("slow-compute", [1])]


@pytest.mark.slow
def test_a_lone_rank_that_shares_its_core_with_other_programs_is_reported(ranks):
    ranks.start([{}], first=doctor_script.share_a_core_with_two_busy_loops)
    report = ranks.finish(0)
    assert [(finding["id"], finding["ranks"]) for finding in report["findings"]] == [("partial-core", [0])]
    assert findings(report) == []  # The rank's speed bears it out.
    assert not (ranks.folder / "scontrol.calls").exists()


@pytest.mark.slow
def test_a_rank_that_cannot_start_its_monitor_is_named_and_slurm_is_only_asked(ranks):
    first, second = slurm_ranks(2, SLURM_TASK_PID=1, SLURM_JOB_END_TIME=int(time.time()) + 3600)
    ranks.start([first])
    ranks.start([second], first=doctor_script.lose_python)
    while ranks.is_running(0) and not (ranks.folder / "scontrol.calls").exists():
        time.sleep(0.01)
    os.kill(ranks.pids[0], signal.SIGUSR1)  # As Slurm does in a job that is shorter than its warning.
    report = ranks.finish(0)
    assert findings(report) == [("no-monitor", [0, 1])]
    assert "rank 1 can't start its monitor" in report["findings"][-1]["seen"]
    assert 3400 < report["ranks"][0]["seconds_left"] <= 3600
    calls = (ranks.folder / "scontrol.calls").read_text().splitlines()
    assert calls == [f"show job {first['SLURM_JOB_ID']}", "show config"]


def test_the_ranks_that_joined_report_the_one_that_did_not(ranks):
    ranks.start(bare_ranks(3)[:2], "--timeout", 3)
    report = ranks.finish(1)
    assert findings(report) == [("missing-ranks", [2])]
    assert [record["has_arrived"] for record in report["ranks"]] == [True, True]


def test_a_taken_port_ends_all_ranks_with_one_report(ranks):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks.start(bare_ranks(2, MASTER_PORT=listener.getsockname()[1]), "--timeout", 3600)
        report = ranks.finish(1)
    assert findings(report) == [("port-taken", [0])]
    assert len(report["ranks"]) == 2


@pytest.mark.slow
@needs_named_gloo_threads
def test_a_collective_that_hangs_on_a_stopped_rank_is_reported(ranks):
    ranks.start(bare_ranks(2), "--timeout", 4)
    ranks.await_group(1)
    os.kill(ranks.pids[1], signal.SIGSTOP)
    assert findings(ranks.finish(1, [0])) == [("silent-ranks", [1])]


@needs_named_gloo_threads
def test_when_rank_0_is_killed_another_reports(ranks):
    ranks.start(bare_ranks(2), "--timeout", 3600)
    ranks.await_group(0)
    time.sleep(0.2)
    os.kill(ranks.pids[0], signal.SIGKILL)
    assert ("silent-ranks", [0]) in findings(ranks.finish(1, [1]))


@pytest.mark.slow
def test_two_torchruns_that_were_started_by_hand_give_one_report():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    commands = [[*torchrun, f"--node-rank={node}", "--no-python", *DOCTOR, "--json"] for node in range(2)]
    first, second = run_together([(command, NO_GPU) for command in commands], timeout=100)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    report = the_report(first.output + second.output)
    assert (report["launcher"], [rank["stage"] for rank in report["ranks"]]) == ("torchrun", ["done"] * 2)


def test_a_platform_with_one_process_a_node_gets_its_ranks_as_from_lightning():
    launch = detect({name: str(value) for name, value in sagemaker(1, 3, "first", 7777).items()}, Process())
    launches = [(one.rank, one.world_size, one.main_address, one.main_port) for one in spawn.plan(launch, 2)]
    assert launches == [(2, 6, "first", 7777), (3, 6, "first", 7777)]


def test_variables_that_contradict_each_other_are_a_finding():
    finished = run([*DOCTOR, "--json"], {"RANK": 5, "WORLD_SIZE": 2})
    (finding,) = the_report(finished.output)["findings"]
    assert (finished.status, finding["id"]) == (1, "failed")
    assert "WORLD_SIZE" in finding["seen"]


def test_a_torch_that_cannot_be_loaded_is_a_finding(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    finished = run(DOCTOR, cwd=tmp_path)
    assert finished.status == 1
    assert "libcudnn.so.9" in finished.output
    assert finished.output.endswith("Training would not work: 1 error.\n")


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        (["--ranks", "0"], {}, "--ranks is 0. Give a number from 1"),
        (["--timeout", "nan"], {}, "--timeout is nan. Give seconds"),
        (["--html", "/dev/null/page.html"], {}, "--html is '/dev/null/page.html', which can't be written"),
        (
            ["--ranks", "2"],
            {"RANK": "0", "WORLD_SIZE": "2"},
            "has started 2 ranks already. Leave out --ranks.",
        ),
        (["--ranks", "2"], {"NODE_RANK": "1", "WORLD_SIZE": "8"}, "NODE_RANK=1 shows that each node"),
        ([], {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, "torchrun --nnodes=N"),
    ],
)
def test_a_bad_option_is_refused(options, variables, message, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", *options]) == 2
    assert message in capsys.readouterr().err
