"""Real CPU Trainers under the launches that detection must get right. All nodes are this machine."""

import os
import sys

import pytest

from lightning_distinit.launch import current_launch
from lightning_distinit.launch.per_node import leave_ranks_to_lightning, lightning_starts_ranks
from lightning_distinit.launch.process import own_identity
from tests.launch.recordings import environment
from tests.launch.sources import apinfo, aws_batch, enroot, jsrun, mpirun_per_node, pals, volcano
from tests.support.forked import values
from tests.support.jobs import assert_one_job, records_in, train_command
from tests.support.model import fit
from tests.support.platforms import kubeflow
from tests.support.processes import free_port


def under_submitit(folder, port):
    return [environment("submitit_local", task, SUBMITIT_LOCAL_JOB_ID=port) for task in range(2)]


def under_jsrun(folder, port):
    (folder / "ranks").write_text("localhost\n127.0.0.1\n127.0.0.1\n")
    shared = {"LSB_JOBID": port, "LSB_DJOB_RANKFILE": folder / "ranks"}
    one_per_node = {"JSM_NAMESPACE_LOCAL_RANK": 0, "JSM_NAMESPACE_LOCAL_SIZE": 1}
    return [jsrun(rank, 1) | shared | one_per_node for rank in range(2)]


def under_pals(folder, port):
    (folder / "apinfo").write_bytes(apinfo(["127.0.0.1"] * 2, [1, 0]))
    return [pals(rank, PALS_APID=port, PALS_APINFO=folder / "apinfo") for rank in range(2)]


def on_aws_batch(folder, port):
    return [aws_batch(index, 2, "127.0.0.1", main=1) | {"MASTER_PORT": port} for index in (1, 0)]


@pytest.mark.parametrize("launch", [under_submitit, under_jsrun, under_pals, on_aws_batch])
def test_the_processes_form_one_job(tmp_path, launch):
    assert_one_job(values(fit, launch(tmp_path, free_port())), 2)


def by_hand_with_group_rank(port):
    return [
        {"GROUP_RANK": 0, "MASTER_PORT": port},
        {"GROUP_RANK": 1, "MASTER_PORT": port, "MASTER_ADDR": "127.0.0.1"},
    ]


def as_lightning_on_a_platform(port):
    """The user numbers the nodes the other way round."""
    own = {"DISTINIT_LAUNCHER": "lightning"}
    return [kubeflow(1 - node, 2, "127.0.0.1", port) | own | {"NODE_RANK": node} for node in range(2)]


@pytest.mark.parametrize("nodes", [by_hand_with_group_rank, as_lightning_on_a_platform])
def test_nodes_that_the_user_numbers_form_one_job(nodes):
    records = values(fit, nodes(free_port()), {"num_nodes": 2})
    assert_one_job(records, 2)


def fit_from_first_process(folder, arguments):
    """Lightning starts its ranks as copies of the script that it takes this process to be."""
    sys.modules["__main__"].__spec__, sys.argv = None, train_command(folder, **arguments)[1:]
    assert lightning_starts_ranks(current_launch(), 2, arguments["num_nodes"], os.environ)
    leave_ranks_to_lightning(os.environ, own_identity())
    fit(arguments, str(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes",
    [
        lambda port: [volcano(0, 2, port), mpirun_per_node(1, 2, port)],
        lambda port: [enroot(port)],
    ],
    ids=["volcano and mpirun", "enroot"],
)
def test_lightning_starts_the_ranks_from_one_process_per_node(tmp_path, nodes):
    environments = nodes(free_port())
    values(fit_from_first_process, environments, tmp_path, {"devices": 2, "num_nodes": len(environments)})
    records = records_in(tmp_path)
    assert_one_job(records, 2 * len(environments))
    assert [int(record["variables"]["RANK"]) for record in records] == list(range(len(records)))
