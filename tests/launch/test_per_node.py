"""Launches of one process per node, from which Lightning starts the ranks as it does in stock."""

import pytest

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import detect, exports
from lightning_distinit.launch.per_node import leave_ranks_to_lightning, lightning_starts_ranks
from lightning_distinit.launch.process import Ancestor, Process
from lightning_distinit.launch.request import Request, check_request, check_unlaunched, uneven_nodes
from tests.launch.recordings import environment
from tests.launch.sources import enroot, mpirun_per_node, volcano
from tests.support.platforms import kubeflow

FIRST = Process(pid=9, host="a")
BY_HAND = {"NODE_RANK": 1, "MASTER_ADDR": "a", "MASTER_PORT": 1234}


def text(environ, **changes):
    return {name: str(value) for name, value in (environ | changes).items() if value is not None}


@pytest.mark.parametrize(
    ("environ", "devices", "num_nodes", "expected"),
    [
        (text(volcano(1, 2, 1234)), 8, 2, True),
        (text(volcano(0, 2, 1234), MASTER_ADDR=None), 8, 2, True),
        (text(volcano(1, 2, 1234), NODE_RANK=None, GROUP_RANK=1), 8, 2, True),
        (text(mpirun_per_node(1, 2, 1234)), 8, 2, True),
        (text(mpirun_per_node(0, 1, 1234), NODE_RANK=None, MASTER_PORT=None), 8, 1, True),
        (text(enroot(1234)), 8, 1, True),
        (environment("step_subset", 1, SLURM_JOB_NAME="bash", **BY_HAND), 8, 2, True),
        (environment("step_subset", 1, **BY_HAND), 8, 2, False),
        (text(volcano(1, 2, 1234)), 1, 2, False),
        (text(volcano(1, 2, 1234), NODE_RANK=None), 8, 2, False),
        (text(volcano(1, 2, 1234), LOCAL_RANK=0), 8, 2, False),
        (text(volcano(1, 2, 1234), DISTINIT_LAUNCHER="torchrun"), 8, 2, False),
        (text(volcano(0, 4, 1234)), 2, 2, False),  # The first of four ranks that were started by hand.
        (text(mpirun_per_node(1, 2, 1234), MASTER_PORT=None), 8, 2, False),
        (text(enroot(1234), TORCHELASTIC_RUN_ID="x"), 8, 1, False),
        (text(enroot(1234), SLURM_NTASKS=None), 8, 1, False),
        ({}, 8, 1, False),
    ],
)
def test_when_lightning_starts_the_ranks(environ, devices, num_nodes, expected):
    assert lightning_starts_ranks(detect(environ, FIRST), devices, num_nodes, environ) == expected


def test_an_earlier_trainers_exports_do_not_change_the_answer():
    environ = text(mpirun_per_node(0, 1, 1234))
    exports.export(environ, {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}, FIRST.identity)
    assert lightning_starts_ranks(detect(environ, FIRST), 2, 1, environ)


@pytest.mark.parametrize("launcher", [volcano, mpirun_per_node])
def test_the_first_process_and_its_children_then_read_lightnings_variables(launcher):
    environ = text(launcher(1, 2, 1234))
    leave_ranks_to_lightning(environ, FIRST.identity)
    first = detect(environ, FIRST)
    assert (first.is_external, first.node_rank, first.main_port, first.ignored) == (False, 1, 1234, ())
    check_unlaunched(4, 2, environ, first)
    exports.export(environ, {"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, FIRST.identity)
    child = detect(environ | {"LOCAL_RANK": "3"}, Process(10, "a", (Ancestor(9, "python"),)))
    assert (child.is_external, child.rank, child.world_size) == (False, 7, 8)


@pytest.mark.parametrize("ancestors", [(), (Ancestor(10, "pt_elastic"), Ancestor(9, "python"))])
def test_a_job_that_such_a_rank_launches_reads_its_own_launch(ancestors):
    environ = {}
    leave_ranks_to_lightning(environ, FIRST.identity)
    assert detect(environ | environment("torchrun", 1), Process(11, "a", ancestors)).launcher == "torchrun"


def test_lightnings_children_keep_the_record_of_exports_beside_a_launchers_rank():
    environ = text(volcano(1, 2, 1234))
    exports.export(environ, {"WORLD_SIZE": 8, "OMP_NUM_THREADS": 2}, "parent")
    environ["LOCAL_RANK"] = "3"
    exports.export(environ, {"RANK": 7}, "child")
    assert exports.is_exported(environ, "OMP_NUM_THREADS")


@pytest.mark.parametrize(
    "outer", [kubeflow(0, 3, "x", 1), volcano(0, 16, 1), environment("srun_n4"), environment("openmpi5")]
)
def test_forcing_lightning_keeps_every_variable_and_reads_only_lightnings(outer):
    environ = text(outer | BY_HAND, DISTINIT_LAUNCHER="lightning")
    launch = detect(environ, FIRST)
    assert (launch.is_external, launch.per_node, launch.ignored) == (False, False, ())
    assert (launch.node_rank, launch.main_address, launch.main_port) == (1, "a", 1234)
    check_unlaunched(4, 2, environ, launch)


@pytest.mark.parametrize(
    ("environ", "node_rank"),
    [
        (text(BY_HAND, NODE_RANK=None, GROUP_RANK=1), 1),
        (text(BY_HAND, GROUP_RANK=0), 1),
        (text(BY_HAND, NODE_RANK=0, MASTER_ADDR=None), 0),
        (text(BY_HAND, RANK=1), 1),
        (text(BY_HAND, RANK="", WORLD_SIZE=8), 1),
        (text(BY_HAND, PMI_RANK=1, PMI_SIZE=2), 1),
    ],
)
def test_nodes_that_were_started_by_hand(environ, node_rank):
    launch = detect(environ, FIRST)
    assert (launch.launcher, launch.node_rank) == ("none", node_rank)
    check_unlaunched(4, 2, environ, launch)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (text(BY_HAND, MASTER_ADDR=None), "num_nodes=2, but .* set NODE_RANK, MASTER_ADDR"),
        (text(BY_HAND, NODE_RANK=0, MASTER_PORT=None), "num_nodes=2, but .* MASTER_PORT"),
        (text(BY_HAND, NODE_RANK=None, GROUP_RANK=2), "GROUP_RANK='2' is not below num_nodes=2"),
        (text(BY_HAND, NODE_RANK=0, PMI_RANK=1, PMI_SIZE=2), "PMI_SIZE='2'.*an MPI launcher"),
    ],
)
def test_nodes_that_can_not_form_one_job(environ, message):
    with pytest.raises(LaunchError, match=message):
        check_unlaunched(4, 2, environ, detect(environ, FIRST))


def test_one_task_per_node_with_more_devices_is_told_both_ways_out():
    with pytest.raises(LaunchError, match=r"--ntasks-per-node=8.*DISTINIT_LAUNCHER=lightning"):
        check_request(Request(8, 2), detect(environment("step_subset"), FIRST))


def test_uneven_pods_are_named_with_their_devices():
    environ = text(kubeflow(1, 2, "a", 1), RANK=None, LOCAL_RANK=0, WORLD_SIZE=4)
    assert "node 0 has 4, but node 1 has 2" in uneven_nodes(detect(environ, FIRST), 8)
    assert uneven_nodes(detect(environ, FIRST), 3) is None
    assert uneven_nodes(detect(environment("srun_n4", 3), FIRST), 8) is None
