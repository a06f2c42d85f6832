"""Keeps this process's variables true to its launch, for libraries that read them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from lightning_distinit.launch import exports
from lightning_distinit.launch.detection import detect, is_helper_of_rank
from lightning_distinit.launch.launchers import torchrun
from lightning_distinit.launch.process import inspect_process, own_identity
from lightning_distinit.launch.record import Launch


def claim_launch(variables: Mapping[str, str] = os.environ) -> Launch:
    """Read the launch, and remove the variables of a parent or an outer launch: torch would believe them."""
    process = inspect_process(os.environ)
    launch = detect(variables, process)
    is_shared = (launch.is_external or launch.per_node) and launch.world_size > 1
    if is_shared and is_helper_of_rank(os.environ, process):
        rank = os.environ.get("RANK", launch.rank) if launch.per_node else launch.rank
        warning = f"This process was started by rank {rank}, so it runs as a job of its own."
        os.environ["DISTINIT_LAUNCHER"] = "none"  # For the ranks that Lightning may start from here, too.
        launch = replace(detect(os.environ, process), warnings=(warning,))
    if exports.owner_of(os.environ) != process.identity:
        exports.retract(os.environ)
    for name in launch.ignored:
        os.environ.pop(name, None)
    if not launch.is_external and os.environ.get("LOCAL_RANK") == "0" and "MASTER_PORT" not in os.environ:
        del os.environ["LOCAL_RANK"]  # Left over: ranks that were started by hand would share a port.
    return launch


def publish(launch: Launch) -> None:
    values = {**_for_all_local_ranks(launch), "RANK": launch.rank, "LOCAL_RANK": launch.local_rank}
    if launch.launcher == torchrun.NAME:
        values = {name: value for name, value in values.items() if name not in os.environ}
    exports.export(os.environ, values, own_identity())


def publish_for_children(launch: Launch) -> None:
    """What the ranks that Lightning is about to start share. It gives each its own ``LOCAL_RANK``."""
    exports.retract(os.environ)
    exports.export(os.environ, _for_all_local_ranks(launch), own_identity())


@contextmanager
def temporarily() -> Iterator[None]:
    """For a run after which this process is no rank of anything, and may yet start other ranks."""
    names = (*torchrun.RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", exports.NOTE)
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in set(names) - set(before):
            os.environ.pop(name, None)
        os.environ.update(before)


def _for_all_local_ranks(launch: Launch) -> dict[str, object]:
    return {
        "WORLD_SIZE": launch.world_size,
        "LOCAL_WORLD_SIZE": launch.local_world_size,
        "NODE_RANK": launch.node_rank,
        "GROUP_RANK": launch.node_rank,
        "MASTER_ADDR": launch.main_address or None,
        "MASTER_PORT": launch.main_port,
    }
