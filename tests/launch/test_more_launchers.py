"""DeepSpeed, Ray Train, Flux and MVAPICH, and the launchers that are refused."""

import socket
import threading

import pytest

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import detect
from lightning_distinit.launch.process import Ancestor, Process, Task
from lightning_distinit.launch.request import own_gpus
from lightning_distinit.rendezvous.address import complete
from tests.launch import recordings


def environment(name, task=0, **changes):
    """A recording, or for Flux a task as flux-environment(7) describes it: two on each of two nodes."""
    if name != "flux":
        return recordings.environment(name, task, **changes)
    job = {"FLUX_JOB_ID": "\u0192DCB6RV", "FLUX_JOB_SIZE": 4, "FLUX_JOB_NNODES": 2, "PMI_SIZE": 4}
    own = {"FLUX_TASK_RANK": task, "FLUX_TASK_LOCAL_ID": task % 2, "PMI_RANK": task}
    return {name: str(value) for name, value in (job | own | changes).items()}


def read(environ, process=None):
    return detect({name: str(value) for name, value in environ.items()}, process or Process())


def mpirun_rsh(prefix, rank, nodes):
    """Two ranks a node, as mpispawn.c describes them."""
    world = {"RANK": rank, "SIZE": 2 * nodes, "LOCAL_RANK": rank % 2, "LOCAL_SIZE": 2}
    shared = {f"{prefix}_NODE_ID": rank // 2, f"{prefix}_NUM_NODES_IN_JOB": nodes, "MPIRUN_ID": 4711}
    return {f"{prefix}_COMM_WORLD_{name}": value for name, value in world.items()} | shared | {"PMI_ID": rank}


@pytest.mark.parametrize("prefix", ["MV2", "MVP"])
def test_mpirun_rsh_gives_the_whole_place(prefix):
    launch = read(mpirun_rsh(prefix, 3, 2))
    assert (launch.launcher, launch.rank, launch.world_size) == ("mvapich", 3, 4)
    assert (launch.local_rank, launch.local_world_size, launch.node_rank, launch.num_nodes) == (1, 2, 1, 2)


def test_mpirun_rsh_needs_an_address_on_several_nodes_only():
    assert (
        len({complete(read(mpirun_rsh("MV2", rank, 1)), 1, {}).main_port for rank in range(2)} - {None}) == 1
    )
    assert complete(read(mpirun_rsh("MV2", 3, 2) | {"MASTER_ADDR": "a"}), 1, {}).main_port
    with pytest.raises(LaunchError, match="Set MASTER_ADDR"):
        complete(read(mpirun_rsh("MV2", 3, 2)), 1, {})


def test_a_flux_task_knows_its_rank_and_one_task_leaves_the_ranks_to_lightning():
    launch = read(environment("flux", 3))
    assert (launch.launcher, launch.rank, launch.world_size) == ("flux", 3, 4)
    assert (launch.local_rank, launch.local_world_size, launch.num_nodes) == (1, None, 2)
    assert read(environment("flux", FLUX_JOB_SIZE=1, FLUX_JOB_NNODES=1, PMI_SIZE=1)).launcher == "none"


def test_flux_jobs_of_one_name_in_two_instances_take_different_ports():
    jobs = [environment("flux", FLUX_JOB_NNODES=1, FLUX_URI=f"local:///tmp/flux-{name}") for name in "ab"]
    assert len({complete(read(job), 1, {}).main_port for job in jobs}) == 2


def serve_pmi(connection):
    """Answers as Flux's simple_server.c does."""
    value = ""
    with connection, connection.makefile("rw") as stream:
        for line in stream:
            request = dict(word.split("=", 1) for word in line.split())
            value = request.get("value", value)
            answers = {
                "get_my_kvsname": "cmd=my_kvsname rc=0 kvsname=\u0192DCB6RV",
                "put": "cmd=put_result rc=0",
                "barrier_in": "cmd=barrier_out rc=0",
                "get": f"cmd=get_result rc=0 value={value}",
            }
            print(answers[request["cmd"]], file=stream, flush=True)


def test_flux_tasks_on_several_nodes_learn_rank_0s_host_over_pmi(monkeypatch):
    ours, theirs = socket.socketpair()
    server = threading.Thread(target=serve_pmi, args=(theirs,))
    server.start()
    monkeypatch.setenv("PMI_FD", str(ours.fileno()))
    found = set()
    with ours:
        for task in (0, 3):
            launch = complete(read(environment("flux", task)), 10, {})
            found.add((launch.main_address, launch.main_port, launch.job))
    server.join()
    assert [host for host, _, _ in found] == [socket.gethostname()]


@pytest.mark.parametrize(("parent", "launcher"), [("flux-shell", "flux"), ("hydra_pmi_proxy", "hydra")])
def test_the_nearer_of_flux_and_mpi_wins(parent, launcher):
    ancestors = tuple(Ancestor(9, name) for name in (parent, "hydra_pmi_proxy", "flux-shell"))
    assert read(environment("flux") | environment("mpich"), Process(ancestors=ancestors)).launcher == launcher


@pytest.mark.parametrize("outer", ["flux", "deepspeed", "ray_train"])
def test_torchrun_inside_wins(outer):
    launch = read(environment(outer) | environment("torchrun", 1))
    assert (launch.launcher, launch.rank, launch.world_size) == ("torchrun", 1, 2)


@pytest.mark.parametrize("outer", ["flux", "deepspeed", "ray_train"])
def test_a_step_started_by_a_rank_is_slurms(outer):
    environ = environment(outer) | environment("srun_n4", 3)
    launch = read(environ, Process(pid=9, task=Task(9, environ=environ)))
    assert (launch.launcher, launch.rank, launch.main_address, launch.warnings) == ("slurm", 3, "node01", ())


def test_one_ray_worker_is_a_whole_job_whatever_started_ray():
    launch = read(environment("srun_n4", 3) | environment("ray_train", WORLD_SIZE=1, LOCAL_WORLD_SIZE=1))
    assert (launch.launcher, launch.world_size, launch.warnings) == ("ray", 1, ())


def test_ray_names_the_gpu():
    launch = read(environment("ray_train", ACCELERATE_TORCH_DEVICE="cuda:1"))
    assert own_gpus([0, 1], launch) == [1]
    assert own_gpus([0, 1], read(environment("ray_train"))) == [0, 1]
    with pytest.raises(LaunchError, match=r"ray gave rank 0 the GPU cuda:1.*Leave devices out"):
        own_gpus([0], launch)


@pytest.mark.parametrize(
    ("name", "forced"),
    [("deepspeed", "torchrun"), ("deepspeed", "deepspeed"), ("ray_train", "ray"), ("flux", "flux")],
)
def test_they_can_be_forced(name, forced):
    launch = read(environment(name, 1, DISTINIT_LAUNCHER=forced))
    assert (launch.launcher, launch.rank, launch.ignored) == (forced, 1, ())
    alone = read(environment(name, 1, DISTINIT_LAUNCHER="none"))
    assert (alone.launcher, alone.world_size) == ("none", 1)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (environment("flux", FLUX_TASK_RANK=9), "FLUX_TASK_RANK='9' is not below FLUX_JOB_SIZE"),
        (environment("deepspeed", CROSS_RANK=2), "CROSS_RANK='2' is not below CROSS_SIZE=2"),
        (environment("ray_train", ACCELERATE_TORCH_DEVICE="cuda:x"), "ACCELERATE_TORCH_DEVICE='cuda:x'"),
        ({"MVP_COMM_WORLD_SIZE": 4}, "MVP_COMM_WORLD_RANK is not set"),
        ({"LSF_PM_TASKID": 2}, "LSF_PM_TASKID='2'.*blaunch.*RANK, WORLD_SIZE"),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 4}, "PALS_LOCAL_SIZE='4'.*Cray PALS"),
    ],
)
def test_bad_input_is_named_with_its_value(environ, message):
    with pytest.raises(LaunchError, match=message):
        read(environ)


def test_blaunch_may_start_each_node_by_hand():
    assert read({"LSF_PM_TASKID": 2, "NODE_RANK": 1}).node_rank == 1
