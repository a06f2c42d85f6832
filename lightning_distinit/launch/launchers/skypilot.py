"""Reads a SkyPilot task, whose ``run`` section is started once on each node."""

from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.ports import port_for_name
from lightning_distinit.launch.variables import Variables, is_host

NAME = "skypilot"


def is_present(variables: Variables) -> bool:
    return variables.has("SKYPILOT_NODE_RANK")


def read(variables: Variables) -> Cluster:
    node_rank = variables.required("SKYPILOT_NODE_RANK")
    addresses = variables.required_text("SKYPILOT_NODE_IPS").split()
    if not all(map(is_host, addresses)):
        raise variables.error("SKYPILOT_NODE_IPS", "is not one address on each line")
    listed = f"the {len(addresses)} addresses in SKYPILOT_NODE_IPS"
    if variables.number("SKYPILOT_NUM_NODES", low=1) not in (None, len(addresses)):
        raise variables.error("SKYPILOT_NUM_NODES", f"doesn't match {listed}")
    if node_rank >= len(addresses):
        raise variables.error("SKYPILOT_NODE_RANK", f"is beyond {listed}")
    # Several tasks can run on one cluster at once.
    port = port_for_name(variables.text("SKYPILOT_TASK_ID") or NAME)
    return Cluster(len(addresses), node_rank, addresses[0], port, "derived from SKYPILOT_TASK_ID")
