"""What a platform that starts one process on each node tells that process."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    """The number of nodes, this node's rank among them, and the address of the first node."""

    num_nodes: int
    node_rank: int
    main_address: str | None = None
    main_port: int | None = None
    port_source: str = ""

    world_sizes: tuple[int, ...] = ()
    """The values of ``WORLD_SIZE`` that the platform itself may set, beside a ``RANK`` that counts nodes."""
    sets_local_rank: bool = False
    """Whether the platform sets ``LOCAL_RANK``. If not, that variable shows that ranks were started later."""
