"""Reads an Azure ML PyTorch job with one process per node. With more, it is read as torchrun."""

from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.variables import Variables

NAME = "azureml"


def is_present(variables: Variables) -> bool:
    return variables.has("AZUREML_NODE_COUNT", "NODE_RANK")


def read(variables: Variables) -> Cluster:
    num_nodes, node_rank = variables.required("AZUREML_NODE_COUNT", low=1), variables.required("NODE_RANK")
    variables.check_below("NODE_RANK", "AZUREML_NODE_COUNT")
    # The address and port are in torch's own variables.
    return Cluster(num_nodes, node_rank, world_sizes=(num_nodes,), sets_local_rank=True)
