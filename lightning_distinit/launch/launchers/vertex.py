"""Reads a Vertex AI custom job. Only the primary replica and the workers train."""

import re

from lightning_distinit.launch.cluster import Cluster
from lightning_distinit.launch.variables import Variables, is_host

NAME = "vertex"
_SPEC = "CLUSTER_SPEC"
# In the order of their ranks, by Vertex AI's names and by TensorFlow's.
_TRAINING_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")


def is_present(variables: Variables) -> bool:
    return '"cluster"' in (variables.peek(_SPEC) or "")


def read(variables: Variables) -> Cluster:
    spec = variables.json(_SPEC)
    try:
        pools, own = spec["cluster"], (spec["task"]["type"], spec["task"]["index"])
        replicas = [(pool, index) for pool in _TRAINING_POOLS for index in range(len(pools.get(pool, ())))]
        main = re.fullmatch(r"(.+):([0-9]{1,5})", pools[replicas[0][0]][0])
    except (LookupError, TypeError, AttributeError):
        main = None
    if not (main and is_host(main[1]) and 0 < int(main[2]) < 65_536):
        raise variables.error(_SPEC, "doesn't give this task, and each pool's replicas as host:port")
    if own not in replicas:
        raise variables.error(
            _SPEC,
            f"makes this replica {own[1]!r} of {own[0]!r}, which is neither the primary nor a worker",
            "Run the script in the first two worker pools only, or set DISTINIT_LAUNCHER=none to run alone.",
        )
    return Cluster(
        len(replicas),
        replicas.index(own),
        main[1],
        int(main[2]),
        f"from {_SPEC}",
        world_sizes=(len(replicas),),
    )
