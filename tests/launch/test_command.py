import json
import os
import pty
import shutil
import sys
from pathlib import Path

import pytest

from tests.launch.recordings import environment
from tests.support import without_torch
from tests.support.processes import run
from tests.support.scripts import python

ENV = [sys.executable, "-m", "lightning_distinit", "env"]


def test_json_has_every_field_and_the_evidence():
    answer = json.loads(run([*ENV, "--json"], environment("step_subset", 1)).output)
    assert 10_000 <= answer.pop("main_port") < 32_768
    assert answer.pop("variables")["SLURM_STEP_NODELIST"] == "node[02-03]"
    ranks = {
        "rank": 1,
        "world_size": 2,
        "local_rank": 0,
        "local_world_size": 1,
        "node_rank": 1,
        "num_nodes": 2,
    }
    assert answer.items() >= {"launcher": "slurm", "main_address": "node02", **ranks}.items()


def test_the_installed_command_shows_the_deciding_variables_only():
    command = shutil.which("distinit", path=Path(sys.executable).parent)
    if command is None:
        pytest.skip("the package is on the path, but not installed")
    output = run([command, "env"], environment("sbatch_mpich", 3)).output
    assert "hydra" in output
    assert "PMI_RANK=3" in output
    assert "SLURM_PROCID" not in output


@pytest.mark.parametrize("hosts", ["node[01-", "a[1-2]" * 9000, "\udcff"], ids=["open", "long", "bytes"])
def test_bad_input_gives_one_short_line(hosts):
    finished = run(ENV, environment("srun_n4", SLURM_STEP_NODELIST=hosts))
    assert finished.status == 2
    assert finished.output.startswith("distinit: SLURM_STEP_NODELIST=")
    assert len(finished.output) < 300


def test_a_host_file_that_would_block_counts_as_unreadable(tmp_path):
    os.mkfifo(tmp_path / "hosts")
    finished = run(
        [*ENV, "--json"], environment("srun_arbitrary", SLURM_HOSTFILE=tmp_path / "hosts"), timeout=20
    )
    assert json.loads(finished.output)["main_address"] is None


@pytest.mark.parametrize(
    ("task", "launcher"), [("$$", "none"), ("$!", "slurm")], ids=["ancestor", "stranger"]
)
def test_a_terminal_counts_only_on_this_process_or_an_ancestor(task, launcher):
    script = f'exec 3<&0; sleep 60 <&3 & SLURM_TASK_PID={task} "$@"; kill $!'
    leader, follower = pty.openpty()
    try:
        finished = run(["sh", "-c", script, "sh", *ENV, "--json"], environment("srun_pty_n2"), stdin=follower)
    finally:
        os.close(leader)
        os.close(follower)
    assert json.loads(finished.output)["launcher"] == launcher


def test_importing_and_asking_change_nothing_and_load_no_torch():
    finished = run(python(without_torch.show_the_launch), environment("srun_n4"))
    assert finished.status == 0, finished.output
