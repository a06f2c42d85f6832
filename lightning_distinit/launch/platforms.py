"""Reads platforms that start one process on each node, from which Lightning then starts the ranks."""

from dataclasses import replace
from typing import Protocol

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.launchers import (
    awsbatch,
    azureml,
    kubeflow,
    sagemaker,
    skypilot,
    torchrun,
    vertex,
)
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import LOOPBACK, Launch
from lightning_distinit.launch.variables import Variables


class Platform(Protocol):
    """The interface of a module that reads one platform.

    It must not rely on ``RANK`` or ``WORLD_SIZE``, which are overwritten when Lightning starts the ranks.
    """

    NAME: str

    def is_present(self, variables: Variables) -> bool: ...

    def read(self, variables: Variables) -> Cluster: ...


PLATFORMS: tuple[Platform, ...] = (kubeflow, sagemaker, vertex, azureml, skypilot, awsbatch)
# NODE_RANK counts nodes on the platforms as it does in Lightning.
RANK_VARIABLES = tuple(name for name in torchrun.RANK_VARIABLES if name != "NODE_RANK")


def find(variables: Variables) -> Platform | None:
    return next((platform for platform in PLATFORMS if platform.is_present(variables)), None)


def has_set_rank(variables: Variables) -> bool:
    """Whether a platform set ``RANK`` and ``WORLD_SIZE``, in which case they describe nodes, not ranks.

    The value of ``RANK`` plays no part, so that all nodes come to the same answer.
    """
    cluster = _cluster_if_readable(variables)
    if cluster is None or (variables.has("LOCAL_RANK") and not cluster.sets_local_rank):
        return False
    return variables.has("RANK") and variables.peek("WORLD_SIZE") in [str(n) for n in cluster.world_sizes]


def read_around(variables: Variables) -> Launch | None:
    """The platform that another launcher runs on, if there is one and it can be read."""
    platform, cluster = find(variables), _cluster_if_readable(variables)
    return _first_of_node(platform.NAME, cluster) if platform and cluster else None


def find_inside_step(variables: Variables, process: Process, step: Launch) -> Platform | None:
    """The platform that ran srun itself, with one task per node, as SkyPilot does on a Slurm cluster.

    Such a platform sets its variables inside the task. If the user ran srun, the task was started with them.
    """
    platform, cluster = find(variables), _cluster_if_readable(variables)
    if not (platform and cluster and process.task and process.task.environ):
        return None
    is_inside = not platform.is_present(Variables(process.task.environ))
    return platform if is_inside and cluster.num_nodes == step.num_nodes == step.world_size else None


def read(platform: Platform, variables: Variables) -> Launch:
    """Describes the process that the platform started, or one that Lightning has started from that."""
    launch = _first_of_node(platform.NAME, _with_users_node_rank(platform.read(variables), variables))
    num_nodes, node_rank = launch.world_size, launch.rank
    if num_nodes > 1:
        for name, known in (("MASTER_ADDR", launch.main_address), ("MASTER_PORT", launch.main_port)):
            if known is None and not variables.has(name):
                raise LaunchError(
                    f"{name} is not set, and {platform.NAME} doesn't say where its {num_nodes} nodes meet."
                    " Set MASTER_ADDR to the first node's host and MASTER_PORT to a free port, on every node."
                )
    if not variables.has("LOCAL_RANK", "WORLD_SIZE"):
        return launch
    local_rank, world_size = variables.required("LOCAL_RANK"), variables.required("WORLD_SIZE", low=1)
    local_size, rest = divmod(world_size, num_nodes)
    fix = "Unset LOCAL_RANK and WORLD_SIZE, and let Lightning set them."
    if rest:
        raise variables.error("WORLD_SIZE", f"is not a multiple of {platform.NAME}'s {num_nodes} nodes", fix)
    if local_rank >= local_size:
        raise variables.error("LOCAL_RANK", f"is not below this node's {local_size} ranks", fix)
    rank = node_rank * local_size + local_rank
    return replace(
        launch, rank=rank, world_size=world_size, local_rank=local_rank, local_world_size=local_size
    )


def _cluster_if_readable(variables: Variables) -> Cluster | None:
    platform = find(variables)
    try:
        return platform.read(variables.untracked()) if platform else None
    except LaunchError:
        return None


def _with_users_node_rank(cluster: Cluster, variables: Variables) -> Cluster:
    """Let the user's ``NODE_RANK`` override the platform's, if the user has also set ``MASTER_ADDR``."""
    node_rank = variables.number("NODE_RANK")
    if node_rank is None or node_rank == cluster.node_rank:
        return cluster
    if node_rank >= cluster.num_nodes or not variables.has("MASTER_ADDR"):
        raise variables.error(
            "NODE_RANK",
            f"contradicts the platform, by which this is node {cluster.node_rank} of {cluster.num_nodes}",
            "Unset it, or set DISTINIT_LAUNCHER=lightning and start each node by hand.",
        )
    return replace(cluster, node_rank=node_rank)


def _first_of_node(name: str, cluster: Cluster) -> Launch:
    """The launch with one rank on each node. A single node takes any free port, so jobs can share it."""
    is_alone = cluster.num_nodes == 1
    own_address = LOOPBACK if cluster.node_rank == 0 else None  # The first node needn't know its address.
    return Launch(
        name,
        rank=cluster.node_rank,
        world_size=cluster.num_nodes,
        local_rank=0,
        local_world_size=1,
        node_rank=cluster.node_rank,
        num_nodes=cluster.num_nodes,
        main_address=LOOPBACK if is_alone else cluster.main_address or own_address,
        main_port=None if is_alone else cluster.main_port,
        port_source="" if is_alone else cluster.port_source,
        per_node=True,
        reason=f"{name} starts one process on each node, and Lightning starts the ranks.",
    )
