"""Real Trainers on two nodes of a platform, both of them this machine."""

import os
import subprocess
import sys

import pytest

from tests.support import internals
from tests.support.forked import attempt, slurm_ranks, succeed, values
from tests.support.jobs import assert_one_job, records_in, train_command
from tests.support.model import Witness, fit, loader, make_trainer
from tests.support.platforms import azureml, kubeflow, sagemaker, skypilot, vertex
from tests.support.processes import free_port
from tests.support.scripts import python


def two_nodes(platform):
    port = free_port()
    return [platform(node, 2, "127.0.0.1", port) for node in range(2)]


def fit_as_script(folder):
    """Lightning starts its ranks as copies of the script that it takes this process to be."""
    sys.modules["__main__"].__spec__, sys.argv = None, train_command(folder, devices=2)[1:]
    fit({"devices": 2}, str(folder))


@pytest.mark.slow
def test_lightning_starts_the_ranks_of_each_pod_and_both_pods_end(tmp_path):
    first, _ = succeed(fit_as_script, two_nodes(kubeflow), tmp_path)
    records = records_in(tmp_path)
    assert_one_job(records, 4)
    assert [record["variables"]["RANK"] for record in records] == ["0", "1", "2", "3"]
    assert "launcher kubeflow, 4 ranks on 2 nodes" in first.output


def fit_as_script_with(folder, arguments):
    sys.modules["__main__"].__spec__, sys.argv = None, train_command(folder, **arguments)[1:]
    fit(arguments, str(folder))


def volcano(node, nodes, host, port):
    """With NODE_RANK=$RANK, as its users write."""
    return {"RANK": node, "NODE_RANK": node, "WORLD_SIZE": nodes, "MASTER_ADDR": host, "MASTER_PORT": port}


def open_mpi_with_one_per_node(node, nodes, host, port):
    mpi = {"RANK": node, "SIZE": nodes, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
    mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in mpi.items()}
    return mpi | {"NODE_RANK": node, "MASTER_ADDR": host, "MASTER_PORT": port}


def group_rank_and_no_address_on_node_0(node, nodes, host, port):
    return {"GROUP_RANK": node, "MASTER_PORT": port} | ({"MASTER_ADDR": host} if node else {})


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, "ddp"])
@pytest.mark.parametrize(
    "platform", [volcano, open_mpi_with_one_per_node, group_rank_and_no_address_on_node_0]
)
def test_one_process_per_node_gets_a_rank_for_each_device(tmp_path, platform, strategy):
    succeed(
        fit_as_script_with,
        two_nodes(platform),
        tmp_path,
        {"devices": 2, "num_nodes": 2, "strategy": strategy},
    )
    assert_one_job(records_in(tmp_path), 4)


def test_one_task_under_pyxis_gets_a_rank_for_each_device(tmp_path):
    (task,) = slurm_ranks(1, SLURM_NTASKS=1, RANK=0, LOCAL_RANK=0, WORLD_SIZE=1)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    values(fit_with_forked_ranks, [task | address], str(tmp_path))
    assert_one_job(records_in(tmp_path), 2)


def fit_with_the_nodes_devices():
    fit({"devices": 1 + int(os.environ["PET_NODE_RANK"]), "strategy": {"start_method": "fork"}})


@pytest.mark.slow
def test_uneven_pods_are_refused_as_such():
    for outcome in attempt(fit_with_the_nodes_devices, two_nodes(kubeflow)):
        assert "The nodes have different numbers of devices" in outcome.output


def fit_with_forked_ranks(folder):
    fit({"devices": 2, "strategy": {"start_method": "fork"}}, folder)


def test_a_platforms_own_local_rank_does_not_stop_lightning(tmp_path):
    values(fit_with_forked_ranks, two_nodes(azureml), str(tmp_path))
    assert_one_job(records_in(tmp_path), 4)


@pytest.mark.parametrize(
    ("platform", "arguments"),
    [(skypilot, {}), (vertex, {"plugin": False}), (sagemaker, {"strategy": "ddp", "num_nodes": 2})],
)
def test_nodes_with_one_device_form_one_job(platform, arguments):
    assert_one_job(values(fit, two_nodes(platform), arguments), 2)


def fit_twice_and_ask_a_child():
    fit()
    return fit(), subprocess.check_output(python(internals.print_detected_launcher), text=True, timeout=60)


def test_a_second_trainer_shares_the_job_and_a_ranks_child_does_not():
    records, answers = zip(*values(fit_twice_and_ask_a_child, two_nodes(kubeflow)), strict=True)
    assert_one_job(records, 2)
    assert answers == ("none\n",) * 2


def fit_stock(strategy):
    make_trainer(strategy).fit(Witness(), loader())


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_a_stock_strategy_that_would_train_each_node_alone_is_refused(strategy):
    for outcome in attempt(fit_stock, two_nodes(sagemaker), strategy):
        assert "LaunchError" in outcome.error
        assert "sagemaker" in outcome.error
