"""DeepSpeed's launcher, started once for each node as its mode without ssh asks, and its checkpoints."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

import lightning_distinit as distinit
from tests.support.actions import kill
from tests.support.jobs import assert_one_job, records_in, train_command
from tests.support.processes import free_port, run_together
from tests.support.scripts import python

pytestmark = pytest.mark.platforms


def test_nodes_with_different_numbers_of_ranks(tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_text("first slots=2\nsecond slots=1\n")
    deepspeed = [
        Path(sys.executable).with_name("deepspeed"),
        "--no_local_rank",
        "--no_ssh",
        "--hostfile",
        hostfile,
    ]
    deepspeed += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    script = train_command(tmp_path)[1:]
    first, second = run_together([([*deepspeed, f"--node_rank={node}", *script], {}) for node in range(2)])
    assert (first.status, second.status) == (0, 0), first.output + second.output
    records = records_in(tmp_path)
    assert_one_job(records, 3)
    assert [record["node_rank"] for record in records] == [0, 0, 1]
    assert "launcher deepspeed, 3 ranks on 2 nodes" in first.output


class Fatal:
    def __reduce__(self):
        kill()


def die_in_the_third_save(path):
    """Lightning's strategy refuses to start on CPUs, so it is handed an engine that DeepSpeed has made."""
    import deepspeed

    class Strategy(distinit.AffinityMixin, DeepSpeedStrategy):
        pass

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    distinit.init("gloo")
    layer, config = torch.nn.Linear(4, 4), {"train_batch_size": 2, "zero_optimization": {"stage": 1}}
    optimizer = torch.optim.Adam(layer.parameters())
    strategy = Strategy(config=config, cluster_environment=distinit.SlurmAutoEnv())
    strategy.model = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)[0]
    strategy.save_checkpoint({"step": 1}, path)
    strategy.save_checkpoint({"step": 2}, path)
    assert strategy.model.load_checkpoint(path)[1]["step"] == 2
    strategy.save_checkpoint({"step": Fatal()}, path)


def test_a_kill_in_mid_write_leaves_the_previous_checkpoint(start, tmp_path):
    path = tmp_path / "last.ckpt"
    job = start(command=python(die_in_the_third_save, path), env={"DS_ACCELERATOR": "cpu"})
    assert job.finish(200) == [-9, 1], job.output
    assert torch.load(path / "checkpoint/mp_rank_00_model_states.pt", weights_only=False)["step"] == 2
    assert len(list(path.glob("checkpoint/*optim_states.pt"))) == 2
