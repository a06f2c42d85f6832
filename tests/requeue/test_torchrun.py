"""The manual's recipe by which torchrun restarts a job that has lost a rank."""

import shlex

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.requeue.project import (
    Project,
    check_one_run,
    noted,
    recipe,
    run,
    run_undisturbed,
    seconds_to_restart,
)
from tests.support.actions import kill
from tests.support.processes import free_port
from tests.support.scripts import python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def undisturbed(zygote, tmp_path_factory):
    return run_undisturbed(zygote, tmp_path_factory.mktemp("undisturbed"))


def fit_from_last(project):
    trainer = project.new_trainer()
    trainer.callbacks.append(
        ModelCheckpoint("runs/trial", every_n_train_steps=3, save_top_k=0, save_last=True)
    )
    project.fit(trainer, ckpt_path="last")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_job_that_loses_a_rank_ends_with_the_same_weights_and_log(start, tmp_path, undisturbed, rank):
    _, *options, _ = shlex.split(recipe("--max-restarts"))
    project = Project(at={7: kill}, actor=rank, main=fit_from_last)
    job = start(launcher=[{}], command=["-m", "torch.distributed.run", *options, *python(run, project)[1:]])
    assert job.finish(200) == [0], job.output
    assert noted(tmp_path, "starts") == [0, 6]
    assert check_one_run(tmp_path) == undisturbed
    print(f"{seconds_to_restart(tmp_path, 7):.1f} s from the kill to the next step")


def test_the_log_goes_on_if_only_another_nodes_torchrun_has_counted_the_restart(start, tmp_path, undisturbed):
    command = python(run, Project(at={8: kill}, main=fit_from_last))
    for counts in ([0, 0], [0, 1]):
        ranks = [
            {"TORCHELASTIC_RESTART_COUNT": count, "RANK": rank, "LOCAL_RANK": rank}
            for rank, count in enumerate(counts)
        ]
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        job = start(launcher=ranks, env=env | {"TORCHELASTIC_MAX_RESTARTS": 3}, command=command)
        statuses = job.finish()
    assert statuses == [0, 0], job.output
    assert check_one_run(tmp_path) == undisturbed
