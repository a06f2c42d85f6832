"""Reads Kubeflow's PyTorchJob and TrainJob, which put torchrun's options in ``PET_`` variables."""

from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.variables import Variables

NAME = "kubeflow"


def is_present(variables: Variables) -> bool:
    return variables.has("PET_NNODES")


def read(variables: Variables) -> Cluster:
    nodes = variables.text("PET_NNODES") or ""
    if nodes == "1:1":
        return Cluster(1, 0)
    if ":" in nodes:
        problem = "is the range of an elastic job, whose pods only torchrun can number"
        raise variables.error("PET_NNODES", problem, "Start the script with torchrun.")
    num_nodes = variables.required("PET_NNODES", low=1)
    if num_nodes > 1 and not variables.has("PET_NODE_RANK"):
        problem = "comes without PET_NODE_RANK, so this pod's place in the job is unknown"
        raise variables.error("PET_NNODES", problem, "Give the PyTorchJob a Master replica.")
    variables.check_below("PET_NODE_RANK", "PET_NNODES")
    # A PyTorchJob's WORLD_SIZE counts processes if nprocPerNode is a number, and pods if it is a word.
    is_counted = (variables.peek("PET_NPROC_PER_NODE") or "").isdecimal()
    per_node = variables.required("PET_NPROC_PER_NODE") if is_counted else 1
    return Cluster(
        num_nodes,
        variables.number("PET_NODE_RANK") or 0,
        main_address=variables.host("PET_MASTER_ADDR"),
        main_port=variables.port("PET_MASTER_PORT"),
        port_source="from PET_MASTER_PORT",
        world_sizes=(num_nodes, num_nodes * per_node),
    )
