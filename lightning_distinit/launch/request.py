"""Checks the ``devices`` and ``num_nodes`` that the user asked for against the launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import exports
from lightning_distinit.launch.launchers import unlaunched
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

# For each launcher, the options for that many ranks on a node, and for that many nodes.
_OPTIONS = {
    "slurm": ("srun --ntasks-per-node={}", "srun --nodes={}"),
    "torchrun": ("torchrun --nproc-per-node={}", "torchrun --nnodes={}"),
    "openmpi": ("mpirun -N {}", "{} hosts in mpirun --host"),
    "hydra": ("mpiexec -ppn {}", "{} hosts in mpiexec -hosts"),
    "flux": ("flux run --tasks-per-node={}", "flux run --nodes={}"),
    "pals": ("mpiexec --ppn {}", "{} hosts in mpiexec --hosts"),
    "submitit": ("tasks_per_node={}", "the Slurm executor and nodes={}"),
    "deepspeed": ("deepspeed --num_gpus={}", "deepspeed --num_nodes={}"),
}
_PER_NODE_HINT = (
    " To have Lightning start each node's ranks, set DISTINIT_LAUNCHER=lightning, NODE_RANK, MASTER_ADDR and"
    " MASTER_PORT, and pass num_nodes."
)


@dataclass(frozen=True)
class Request:
    """The ``devices`` and ``num_nodes`` that the user passed. Each is ``None`` if it was left out."""

    devices: int | None = None
    num_nodes: int | None = None


def check_request(request: Request, launch: Launch, *, is_for_all: bool = False) -> None:
    """Raise ``LaunchError`` if the request contradicts the launch.

    By default this checks only what every rank sees alike, so that all ranks stop together. The rendezvous
    passes ``is_for_all`` to check the rest, because it sends one rank's error to all the others.
    """
    per_node_option, nodes_option = _OPTIONS.get(launch.launcher, ("{} ranks a node", "{} nodes"))
    most, nodes = launch.most_ranks_per_node, launch.num_nodes
    is_even = (most or 0) * (nodes or 0) == launch.world_size
    fits = request.devices in (most, launch.local_world_size)
    if request.devices and most and not fits and (is_even or is_for_all or request.devices > most):
        hint = _PER_NODE_HINT if most == 1 and launch.launcher not in ("torchrun", "deepspeed", "ray") else ""
        raise LaunchError(
            f"devices={request.devices}, but {launch.launcher} started {'' if is_even else 'up to '}"
            f"{_count(most, 'rank')} per node, and each rank takes one device. Leave devices out, set"
            f" devices={most}, or launch with {per_node_option.format(request.devices)}.{hint}"
        )
    if request.num_nodes and nodes and request.num_nodes != nodes:
        raise LaunchError(
            f"num_nodes={request.num_nodes}, but {launch.launcher} started ranks on {_count(nodes, 'node')}."
            f" Set num_nodes={nodes}, or launch with {nodes_option.format(request.num_nodes)}."
        )


def check_stock_sizes(devices: int, num_nodes: int, launch: Launch, strategy: str) -> None:
    """Refuse sizes that differ from the launch: stock strategies split data ``devices * num_nodes`` ways."""
    most, nodes = launch.most_ranks_per_node, launch.num_nodes
    if devices * num_nodes == launch.world_size and most in (None, devices):
        return
    fix = "Use strategy=AffinityDDPStrategy(), which follows the launch"
    if most and nodes and most * nodes == launch.world_size:
        fix += f", or set num_nodes={nodes} and devices={most}"
    elif most and nodes:
        fix += " even where nodes have different numbers of ranks, as here"
    else:
        fix += ", or set num_nodes and devices to the launch's nodes and ranks per node"
    where = f" on {_count(nodes, 'node')}" if nodes else ""
    raise LaunchError(
        f"{launch.launcher} started {_count(launch.world_size, 'rank')}{where}, but {strategy} has"
        f" num_nodes={num_nodes} and devices={devices}. {fix}."
    )


def own_gpus(indices: Sequence[int], launch: Launch) -> list[int]:
    """The GPUs that this rank may choose from: all of ``indices``, unless the launcher has assigned one."""
    if launch.gpu is None:
        return list(indices)
    if launch.gpu not in indices:
        raise LaunchError(
            f"{launch.launcher} gave rank {launch.rank} the GPU cuda:{launch.gpu}, but the devices to choose"
            f" from are {list(indices)}. Leave devices out, and CUDA_VISIBLE_DEVICES as it was set."
        )
    return [launch.gpu]


def check_unlaunched(devices: int, num_nodes: int, environ: Mapping[str, str], launch: Launch) -> None:
    """Check the sizes where Lightning starts this node's ranks. Something else must start other nodes."""
    if launch.per_node and num_nodes != launch.num_nodes:
        raise LaunchError(
            f"num_nodes={num_nodes}, but {launch.launcher} runs this script on"
            f" {_count(launch.num_nodes or 1, 'node')}. Set num_nodes={launch.num_nodes}, or leave it out and"
            f" use strategy=AffinityDDPStrategy(), or ask {launch.launcher} for {_count(num_nodes, 'node')}."
            " For independent copies, set DISTINIT_LAUNCHER=none."
        )
    variables = Variables(environ)
    node_variable = unlaunched.node_rank_variable(variables)
    node_rank = variables.number(node_variable)
    in_slurm = variables.has("SLURM_JOB_ID")
    has_address = variables.has("MASTER_ADDR") or not node_rank  # The first node needn't know its address.
    is_by_hand = has_address and variables.has("MASTER_PORT") and (node_rank is not None or not in_slurm)
    if num_nodes > 1 and not (is_by_hand or launch.per_node):
        command = f"srun --nodes={num_nodes} --ntasks-per-node={devices} python ..."
        if not in_slurm:
            command = "srun, torchrun or mpirun"
        raise LaunchError(
            f"num_nodes={num_nodes}, but this process was started on 1 node, and nothing starts the others."
            f" Launch with {command}, or leave num_nodes out. To start each node by hand, set NODE_RANK,"
            " MASTER_ADDR and MASTER_PORT."
        )
    if node_rank is not None and node_rank >= num_nodes:
        raise variables.error(
            node_variable, f"is not below num_nodes={num_nodes}", "Set num_nodes, or unset it."
        )
    # Lightning overwrites WORLD_SIZE when it starts the ranks.
    is_as_lightning = (variables.peek("DISTINIT_LAUNCHER") or "").lower() == unlaunched.AS_LIGHTNING
    if variables.has("LOCAL_RANK") or (node_rank is not None and not is_as_lightning):
        sizes = f"devices={devices} and num_nodes={num_nodes}"
        fix = "Give every Trainer of the job the same devices and num_nodes, or unset it."
        counted_in_nodes = None if variables.has("LOCAL_RANK") else num_nodes  # As some platforms set it.
        if variables.number("WORLD_SIZE") not in (None, devices * num_nodes, counted_in_nodes):
            raise variables.error("WORLD_SIZE", f"doesn't match {sizes}", fix)
        if (variables.number("LOCAL_RANK") or 0) >= devices:
            raise variables.error("LOCAL_RANK", f"doesn't fit {sizes}", fix)


def unused_allocation(world_size: int, num_nodes: int, environ: Mapping[str, str]) -> str | None:
    """A warning if the Slurm job has more nodes than this job uses, or ``WORLD_SIZE`` has more ranks."""
    nodes = environ.get("SLURM_JOB_NUM_NODES", "")
    if nodes.isdecimal() and int(nodes) > num_nodes and environ.get("SLURM_STEP_NUM_TASKS") != "1":
        return (
            f"The Slurm job has {nodes} nodes, but this runs as {_count(world_size, 'rank')} on"
            f" {_count(num_nodes, 'node')}. To use them all, put srun before the command."
        )
    variables = Variables(environ)
    explained_by = ("LOCAL_RANK", unlaunched.node_rank_variable(variables), "DISTINIT_LAUNCHER")
    is_explained = any(map(variables.has, explained_by)) or exports.has_exports(environ)
    if variables.is_at_least("WORLD_SIZE", world_size + 1) and not is_explained:
        return (
            f"WORLD_SIZE={variables.peek('WORLD_SIZE')}, but RANK is not set, so this runs as a job of its"
            f" own with {_count(world_size, 'rank')}. Set RANK for each process, or unset WORLD_SIZE."
        )
    return None


def uneven_nodes(launch: Launch, rank_0s_world_size: int) -> str | None:
    """The error for a rank whose world size differs from rank 0's because the nodes' devices differ.

    Where Lightning starts the ranks, each node multiplies its own devices by the number of nodes. The result
    is ``None`` if that can't be the cause.
    """
    nodes = launch.num_nodes or 1
    if launch.is_external or not launch.node_rank or rank_0s_world_size % nodes:
        return None
    return (
        f"The nodes have different numbers of devices: node 0 has {rank_0s_world_size // nodes}, but node"
        f" {launch.node_rank} has {launch.world_size // nodes}. Lightning needs the same number on every"
        " node. Give each node or pod the same number of GPUs, or set devices to the smallest number, or"
        " start the script with torchrun, which allows uneven nodes."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
