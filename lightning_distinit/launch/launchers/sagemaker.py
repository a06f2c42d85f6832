"""Reads a SageMaker training job with no ``distribution``. With one, SageMaker runs torchrun or mpirun."""

from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.variables import Variables, is_host

NAME = "sagemaker"
_PORT = 7777  # The one that SageMaker gives torchrun.


def is_present(variables: Variables) -> bool:
    return variables.has("SM_CURRENT_HOST", "SM_HOSTS")


def read(variables: Variables) -> Cluster:
    own = variables.required_text("SM_CURRENT_HOST")
    hosts = variables.json("SM_HOSTS")
    if not (isinstance(hosts, list) and all(map(is_host, hosts)) and len(set(hosts)) == len(hosts)):
        raise variables.error("SM_HOSTS", 'is not a list of hosts such as ["algo-1","algo-2"]')
    if own not in hosts:
        raise variables.error("SM_CURRENT_HOST", "is not one of SM_HOSTS")
    if (variables.peek("SM_IS_HETERO") or "").lower() == "true":
        raise variables.error(
            "SM_IS_HETERO",
            "shows several instance groups, and nothing says which of them train",
            "Use a distribution that names them, or set DISTINIT_LAUNCHER=lightning and start each node by"
            " hand.",
        )
    hosts.sort()
    port = variables.port("SM_MASTER_PORT")
    source = "from SM_MASTER_PORT" if port else "the default on SageMaker"
    return Cluster(len(hosts), hosts.index(own), hosts[0], port or _PORT, source)
