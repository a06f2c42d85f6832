"""Each front end, from start to end."""

import json
import os
import sys

import pytest

from tests.frontends.checks import KILL, TRAIN, assert_rank_1_is_named, assert_trained_as_one
from tests.frontends.train import FRONT_ENDS
from tests.support.processes import free_port, run
from tests.support.requirements import needs_fully_shard_on_cpu, with_mark


@pytest.mark.parametrize("front_end", with_mark(FRONT_ENDS, "model_parallel", needs_fully_shard_on_cpu))
def test_it_trains_as_one_job_on_its_own_cores_and_exits_quietly(start, tmp_path, front_end):
    job = start(command=[TRAIN, front_end, tmp_path])
    assert job.finish() == [0, 0], job.output
    first, second = assert_trained_as_one(tmp_path, job.output)
    assert len(os.sched_getaffinity(0)) < 2 or not set(first["cpus"]) & set(second["cpus"])
    assert job.output.count("lightning-distinit") == 1, job.output


@pytest.mark.parametrize("front_end", ["plain", "accelerate", "fabric"])
def test_an_exception_ends_the_job_and_is_shown_once(start, tmp_path, front_end):
    job = start(command=[TRAIN, front_end, tmp_path, "divide by zero"])
    assert 0 not in job.finish(), job.output
    assert_rank_1_is_named(job.output, "raised ZeroDivisionError")
    assert job.output.count("Traceback") == 1, job.output


@pytest.mark.slow
@pytest.mark.parametrize("front_end", with_mark(FRONT_ENDS, "model_parallel", needs_fully_shard_on_cpu))
def test_under_torchrun_with_a_rank_killed(start, tmp_path, front_end):
    job = start(launcher="torchrun", command=[TRAIN, front_end, tmp_path, KILL])
    assert job.finish(150) == [1], job.output
    records = assert_trained_as_one(tmp_path, job.output)
    assert_rank_1_is_named(job.output)
    assert records[0]["has_lightning"] == (front_end in ("fabric", "fsdp", "model_parallel"))


@pytest.mark.parametrize(
    "front_end", ["fabric", *(pytest.param(name, marks=pytest.mark.slow) for name in FRONT_ENDS[3:5])]
)
def test_lightning_starts_the_ranks_and_one_is_killed(start, tmp_path, front_end):
    job = start(ranks=1, command=[TRAIN, front_end, tmp_path, KILL, 2])
    assert job.finish(150) == [1], job.output
    assert_trained_as_one(tmp_path, job.output)
    assert_rank_1_is_named(job.output)


@pytest.mark.slow
def test_accelerate_launch_on_cpus(tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    finished = run([*launch, f"--main_process_port={free_port()}", TRAIN, "accelerate", tmp_path])
    assert finished.status == 0, finished.output
    assert_trained_as_one(tmp_path, finished.output)


def test_fabric_splits_the_data_over_uneven_nodes(start, tmp_path):
    job = start(ranks=(2, 1), command=[TRAIN, "fabric", tmp_path])
    assert job.finish() == [0, 0, 0], job.output
    assert_trained_as_one(tmp_path, job.output, 3)
    assert json.loads((tmp_path / "2.json").read_text())["rank"] == 2
