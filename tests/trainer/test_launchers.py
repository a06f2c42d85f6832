"""Whole scripts, under the launchers that need no cluster.

The zygote starts the first process. The ranks that a launcher then starts are new interpreters.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.forked import bare_ranks
from tests.support.jobs import SAMPLES, assert_one_job, records_in, train_command
from tests.support.model import fit
from tests.support.processes import ROOT, free_port, run, run_together
from tests.support.scripts import python

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]


@pytest.mark.parametrize("start_method", ["popen", pytest.param("spawn", marks=pytest.mark.slow)])
def test_lightning_starts_the_ranks(zygote, tmp_path, start_method):
    finished = run(train_command(tmp_path, devices=2, strategy={"start_method": start_method}), zygote=zygote)
    assert finished.status == 0, finished.output
    records = records_in(tmp_path)
    assert_one_job(records, 2)
    assert finished.output.count("lightning-distinit: launcher none, 2 ranks on 1 node") == 1
    assert [record["variables"]["RANK"] for record in records] == ["0", "1"]
    if len(os.sched_getaffinity(0)) >= 4:
        assert not set(records[0]["cpus"]) & set(records[1]["cpus"])
    assert {*records[0]["cpus"], *records[1]["cpus"]} == os.sched_getaffinity(0)


def fail_once_and_fit(folder):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        fit({"plugin": False})
        dist.barrier()
        os._exit(1)
    fit({"plugin": False}, folder)


@pytest.mark.slow
def test_torchrun_with_the_strategy_alone_and_a_restart(zygote, tmp_path):
    finished = run(
        [*TORCHRUN, "--standalone", "--max-restarts=1", *python(fail_once_and_fit, tmp_path)[1:]],
        zygote=zygote,
    )
    assert finished.status == 0, finished.output
    assert_one_job(records_in(tmp_path), 2)


@pytest.mark.slow  # It starts its ranks with torchrun, which is tested above.
def test_accelerate_launch(zygote, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    finished = run(
        [*launch, f"--main_process_port={free_port()}", *train_command(tmp_path)[1:]], zygote=zygote
    )
    assert finished.status == 0, finished.output
    assert_one_job(records_in(tmp_path), 2)


def test_nodes_started_by_hand_leave_their_ranks_to_lightning(zygote, tmp_path):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = train_command(tmp_path, devices=1, num_nodes=2)
    for finished in run_together([(command, address), (command, address | {"NODE_RANK": 1})], zygote=zygote):
        assert finished.status == 0, finished.output
    assert_one_job(records_in(tmp_path), 2)


def fit_at_every_size(folder):
    assert fit()["group"] == [0, 1]
    fit({"devices": 2}, folder)
    assert fit({"plugin": False})["group"][1] == 2
    assert fit({"strategy": "ddp", "devices": 2, "plugin": False})["group"][1] == 2
    is_first = dist.get_rank() == 0
    if is_first:
        with Path("child").open("w") as file:
            subprocess.run([sys.executable, "-m", "lightning_distinit", "env", "--json"], stdout=file)
    dist.destroy_process_group()
    if is_first:
        assert len(fit({"devices": 1})["seen"]) == SAMPLES
    print("all done")


@pytest.mark.slow
def test_trainers_of_every_size_in_one_script_and_a_child_that_is_no_rank(zygote, tmp_path):
    finished = run(python(fit_at_every_size, tmp_path), zygote=zygote, cwd=tmp_path)
    assert (finished.status, finished.output.count("all done")) == (0, 2), finished.output
    records = records_in(tmp_path)
    assert_one_job(records, 2)
    assert {*records[0]["cpus"], *records[1]["cpus"]} == os.sched_getaffinity(0)
    child = json.loads((tmp_path / "child").read_text())
    assert (child["launcher"], child["world_size"], child["main_port"]) == ("none", 1, None)


@pytest.mark.slow
def test_the_plugin_alone_lets_lightning_start_the_ranks(zygote, tmp_path):
    finished = run(train_command(tmp_path, devices=2, strategy="ddp"), zygote=zygote)
    assert finished.status == 0, finished.output
    assert_one_job(records_in(tmp_path), 2)


@pytest.mark.parametrize(
    ("command", "target", "env", "is_broken"),
    [
        (["project/train.py"], "run", {}, True),
        (["./project/../project/train.py"], "project", {}, True),
        (["project/train.py"], ".", {}, False),
        (["{folder}/project/train.py"], "run", {}, False),
        (["-m", "project.train"], "run", {}, True),
        (["-m", "project"], "run", {}, True),
        (["-m", "project.train"], ".", {}, False),
        (["-m", "project.train"], "run", {"PYTHONPATH": "{folder}"}, False),
        (["-m", "train"], "run", {"PYTHONPATH": "{folder}/project"}, False),
        (["-um", "timeit", "import project.train, os; os._exit(0)"], "run", {}, False),
    ],
)
def test_children_start_in_the_first_folder_only_if_the_command_needs_it(
    tmp_path, command, target, env, is_broken
):
    """These need a new interpreter, as Python itself sets what we read."""
    for name in ("project", "run"):
        (tmp_path / name).mkdir()
    script = f"""import os, sys
sys.path.insert(0, {str(ROOT)!r})
from lightning_distinit.integrations.script_folder import folder_left_by_script
os.chdir({target!r})
print(folder_left_by_script())
"""
    for name in ("train", "__main__"):
        (tmp_path / f"project/{name}.py").write_text(script)
    command = [sys.executable, *(word.format(folder=tmp_path) for word in command)]
    finished = run(
        command, {name: value.format(folder=tmp_path) for name, value in env.items()}, cwd=tmp_path
    )
    assert finished.output == f"{tmp_path if is_broken else None}\n"


def test_the_example_learns_and_says_each_thing_once(zygote):
    finished = run([sys.executable, ROOT / "examples/train.py", "--devices", "2"], zygote=zygote)
    assert finished.status == 0, finished.output
    losses = [float(line.split()[-1]) for line in finished.output.splitlines() if line.startswith("epoch")]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 4
    assert finished.output.count("Seed set to") == 1


@pytest.mark.slow
def test_the_example_config_runs_and_is_saved_in_a_form_that_loads(zygote, tmp_path):
    cli = [sys.executable, ROOT / "examples/cli.py", "fit", "--config"]
    command = [*cli, ROOT / "examples/config.yaml", "--trainer.accelerator=cpu"]
    first, second = run_together([(command, env) for env in bare_ranks(2)], cwd=tmp_path, zygote=zygote)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert "launcher torchrun, 2 ranks" in first.output
    (checkpoint,) = tmp_path.glob("lightning_logs/version_0/checkpoints/*.ckpt")
    assert b"lightning_distinit" not in checkpoint.read_bytes()
    again = run([*cli, tmp_path / "lightning_logs/version_0/config.yaml", "--print_config"], zygote=zygote)
    assert "class_path: lightning_distinit.AffinityDDPStrategy" in again.output
