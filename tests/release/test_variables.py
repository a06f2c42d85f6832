"""The variables that release 0.1.0 reads and exports keep their names and their meanings."""

import json
import os

import pytest
import torch
from loguru import logger

import lightning_distinit
from tests.release.job import slurm_job
from tests.release.test_commands import answer
from tests.support.forked import bare_ranks, succeed, values

ADDRESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1234}
TORCH = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
CLUSTER = {"workerpool0": ["127.0.0.1:1234"], "workerpool1": ["127.0.0.2:1234"]}
#: The second of two processes, under each launcher.
LAUNCHERS = {
    "deepspeed": TORCH | {"CROSS_RANK": 0, "CROSS_SIZE": 1, "LOCAL_SIZE": 2},
    "ray": TORCH | {"RAY_JOB_ID": "01000000", "ACCELERATE_TORCH_DEVICE": "cpu"},
    "torchrun": TORCH,
    "openmpi": {f"OMPI_COMM_WORLD_{name}": n for name, n in {"RANK": 1, "SIZE": 2, "LOCAL_RANK": 1}.items()},
    "hydra": {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2},
    "mvapich": {"MV2_COMM_WORLD_RANK": 1, "MV2_COMM_WORLD_SIZE": 2},
    "flux": {"FLUX_TASK_RANK": 1, "FLUX_JOB_SIZE": 2},
    "slurm": slurm_job()[1],
    "kubeflow": {"PET_NNODES": 2, "PET_NODE_RANK": 1},
    "sagemaker": {"SM_HOSTS": '["127.0.0.1", "127.0.0.2"]', "SM_CURRENT_HOST": "127.0.0.2"},
    "vertex": {"CLUSTER_SPEC": json.dumps({"cluster": CLUSTER, "task": {"type": "workerpool1", "index": 0}})},
    "azureml": {"AZUREML_NODE_COUNT": 2, "NODE_RANK": 1},
    "skypilot": {
        "SKYPILOT_NODE_RANK": 1,
        "SKYPILOT_NUM_NODES": 2,
        "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2",
    },
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher_is_recognised_and_can_be_forced_by_its_name(name, with_fake_scontrol):
    for forced in ({}, {"DISTINIT_LAUNCHER": name}):
        launch = answer("env", env=LAUNCHERS[name] | ADDRESS | with_fake_scontrol | forced)
        assert (launch["launcher"], launch["rank"], launch["world_size"]) == (name, 1, 2)
        assert (launch["main_address"], launch["main_port"]) == ("127.0.0.1", 1234)


def test_forcing_no_launcher_makes_a_process_a_job_of_its_own():
    launch = answer("env", env=TORCH | ADDRESS | {"DISTINIT_LAUNCHER": "none"})
    assert (launch["launcher"], launch["rank"], launch["world_size"]) == ("none", 0, 1)


def variables_after_init():
    lightning_distinit.init("gloo")
    variables = dict(os.environ)
    logger.info("This is information.")
    lightning_distinit.shutdown(synchronize=True)
    return variables, torch.get_num_threads()


def test_the_variables_that_each_rank_gets(with_fake_scontrol):
    ranks = slurm_job(**with_fake_scontrol)
    for rank, (variables, threads) in enumerate(values(variables_after_init, ranks)):
        pinned = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2, "NODE_RANK": 0}
        pinned |= {"GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ranks[0]["MASTER_PORT"]}
        pinned |= {"OMP_NUM_THREADS": threads}
        assert {name: variables[name] for name in pinned} == {name: str(n) for name, n in pinned.items()}
        assert "DISTINIT_EXPORTED" in variables
        # 0.1.0 set two of these, to the values that torch takes when they are unset.
        assert not [name for name in variables if name.startswith("TORCH_NCCL_")]


def test_a_job_submitted_from_a_rank_of_the_release_reads_its_own_launch(with_fake_scontrol):
    """The rank's exports and their record, as 0.1.0 wrote it, are passed on to the new job."""
    exported = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": None}
    record = json.dumps(["another process", exported, dict.fromkeys(exported)])
    inherited = {name: value for name, value in exported.items() if value} | {"DISTINIT_EXPORTED": record}
    launch = answer("env", env=inherited | LAUNCHERS["slurm"] | with_fake_scontrol)
    assert (launch["launcher"], launch["rank"], launch["world_size"]) == ("slurm", 1, 2)


@pytest.mark.parametrize(
    ("threads", "nccl"),
    [("OMP_NUM_THREADS", "TORCH_NCCL_BLOCKING_WAIT"), ("MKL_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING")],
)
def test_the_users_variables_win(threads, nccl):
    ranks = bare_ranks(2, LOGURU_LEVEL="DEBUG", **{threads: 5, nccl: 1})
    outcomes = succeed(with_users_variables, ranks)
    for (variables, after), before in (outcome.value for outcome in outcomes):
        assert (variables[threads], after) == ("5", before)
        assert {name: value for name, value in variables.items() if "TORCH_NCCL_" in name} == {nccl: "1"}
    assert "[rank 1] This is information." in outcomes[1].output


def with_users_variables():
    """torch read the thread variables before this process had them, so its pool has the default size."""
    before = torch.get_num_threads()
    return variables_after_init(), before
