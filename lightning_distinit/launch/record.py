"""``Launch``, the result of detection: this process's rank, the job's size and rank 0's address."""

from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
DERIVED_PORT = "derived from the job's id"


@dataclass(frozen=True)
class Launch:
    """One process's view of the launch. A field is ``None`` if only the rendezvous can determine it."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    main_address: str | None = None
    main_port: int | None = None

    most_ranks_per_node: int | None = None
    job: str = ""
    """An id that is equal on all ranks and unique to this job, or empty if the launcher gives none."""
    hosts: str = ""
    """A host list in which to look for rank 0. It is empty if ``main_address`` is certain."""
    port_source: str = ""
    """Where the port came from, as words that follow "The port is", such as "from MASTER_PORT"."""
    port_is_ours: bool = False
    """Whether we chose the port, so that rank 0 may take another when it is busy."""
    per_node: bool = False
    """Whether a platform started one process on each node, and Lightning starts the ranks from those."""
    gpu: int | None = None
    """CUDA's index of the GPU that the launcher has given this rank, where it names one."""
    is_supervised: bool = False
    """Whether the launcher watches the ranks itself, and kills them also when they have succeeded."""

    reason: str = ""
    variables: tuple[tuple[str, str], ...] = ()
    """The names and values of the variables that detection used."""
    ignored: tuple[str, ...] = ()
    """Variables that are set but describe an outer launch."""
    warnings: tuple[str, ...] = ()

    @property
    def needs_rendezvous(self) -> bool:
        """Whether the ranks must join our rendezvous before a stock strategy can use this launch.

        That is so if a field is unknown, or if rank 0 may be on another host than ``main_address``.
        """
        is_unknown = None in (self.node_rank, self.local_rank, self.main_address)
        return self.is_external and (is_unknown or (bool(self.hosts) and self.num_nodes != 1))

    @property
    def is_external(self) -> bool:
        """Whether a launcher has started all the ranks, so that Lightning must start none."""
        return self.launcher != "none" and not self.per_node
