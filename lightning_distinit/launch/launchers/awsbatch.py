"""Reads a multi-node parallel job of AWS Batch, which starts one container on each node."""

from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.variables import Variables

NAME = "awsbatch"
_NODES = "AWS_BATCH_JOB_NUM_NODES"
_INDEX = "AWS_BATCH_JOB_NODE_INDEX"
_MAIN_INDEX = "AWS_BATCH_JOB_MAIN_NODE_INDEX"
_PORT = 29_500  # torch's default. A fixed port can be named in a security group.


def is_present(variables: Variables) -> bool:
    return variables.has(_NODES, _INDEX)


def read(variables: Variables) -> Cluster:
    num_nodes, index = variables.required(_NODES, low=1), variables.required(_INDEX)
    variables.check_below(_INDEX, _NODES)
    variables.check_below(_MAIN_INDEX, _NODES)
    return Cluster(
        num_nodes,
        # Rank 0 must be on the main node, because only that node's address is given to the others.
        (index - variables.required(_MAIN_INDEX)) % num_nodes,
        main_address=variables.host("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"),
        main_port=_PORT,
        port_source="the default on AWS Batch",
    )
