"""The doctor's data: one record for each rank, and the findings that the checks derive from them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

#: A rank's stages in order, and what it does in each. Both appear in the JSON report.
STAGES = {
    "load": "reading the launch and loading torch",
    "device": "looking at its machine and GPUs",
    "meet": "meeting the other ranks",
    "connect": "making the process group",
    "all-reduce": "timing all-reduce",
    "links": "timing the links between nodes",
    "copy": "timing copies to the GPU",
    "compute": "timing computation",
    "finish": "leaving the process group",
    "done": "waiting for the other ranks' results",
}


@dataclass(frozen=True)
class Record:
    """One rank's results. A field is ``None`` or empty if it doesn't apply or is not measured yet."""

    rank: int
    world_size: int
    host: str
    boot: str = ""  #: Tells apart machines that have the same host name.
    stage: str = "load"
    error: str = ""
    is_late: bool = False  #: The current stage has timed out.
    has_answered: bool = False  #: The rank was still alive just before the report.
    revision: int = 0

    launcher: str = ""
    reason: str = ""
    launch_variables: Mapping[str, str] = field(default_factory=dict)
    local_rank: int | None = None
    node_rank: int | None = None
    num_nodes: int | None = None
    notices: Sequence[str] = ()

    address: str = ""
    port: int | None = None
    resolved: Sequence[str] | None = None  #: The IP addresses that ``address`` has on this host.
    is_own_address: bool | None = None
    is_port_taken: bool = False
    has_arrived: bool = False

    versions: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)

    backend: str = ""
    device: str = ""
    model: str = ""  #: The GPU's model, or the processor's for a CPU rank.
    gpu: str = ""
    gpu_pci: str | None = None
    unusable_gpus: int = 0  #: How many GPUs the driver shows when torch finds none.
    machine: str = ""  #: The node's machine file. Only local rank 0 sends it.
    allowed: str = ""
    cpus: str = ""
    cores: str = ""  #: The lowest CPU of each physical core that the rank runs on.
    gpu_cpus: str = ""
    loader_cores: int | None = None
    is_hybrid: bool = False
    numa: Sequence[int] = ()
    threads: int | None = None
    cpu_quota: float | None = None
    shm_free_bytes: int | None = None
    locked_memory_bytes: int | None = None
    open_files: int | None = None
    infiniband: Sequence[str] = ()

    network: str = ""  #: NCCL's name for the network that it chose.
    wrong_sums: int = 0
    latency_us: float | None = None
    bus_gb_per_s: float | None = None
    all_reduce_bytes: int | None = None
    link_gb_per_s: float | None = None  #: The faster of the node's links to its two neighbours.
    copy_gb_per_s: float | None = None
    gflops: Sequence[float] = ()  #: One rate for each timed interval, by elapsed time.
    cpu_time_gflops: float | None = None  #: The best interval's rate, by CPU time.

    @property
    def stage_index(self) -> int:
        return list(STAGES).index(self.stage)

    @property
    def is_starting(self) -> bool:
        return self.stage in ("load", "device", "meet")

    @property
    def is_final(self) -> bool:
        """Whether the report need not wait for a newer record from this rank."""
        return self.stage == "done" or bool(self.error) or self.has_answered

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        """Ignore unknown fields, because nodes may run different releases."""
        fields = json.loads(text)
        return cls(**{name: fields[name] for name in cls.__dataclass_fields__.keys() & fields})


@dataclass(frozen=True)
class Finding:
    """One problem, why it matters and how to fix it. An error means that training would not work."""

    id: str
    severity: Literal["error", "warning"]
    ranks: Sequence[int]
    seen: str
    why: str
    fix: str
