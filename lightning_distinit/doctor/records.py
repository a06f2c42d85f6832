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
    "monitor": "starting the failure guard",
    "connect": "making the process group",
    "all-reduce": "timing all-reduce",
    "links": "timing the links between nodes",
    "copy": "timing copies to the GPU",
    "compute": "timing computation",
    "finish": "leaving the process group",
    "done": "waiting for the other ranks' results",
}
#: A rank that gets less of a core than this goes on measuring in case the load passes, and is then reported.
ENOUGH_CORE_SHARE = 0.6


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
    core_share: float | None = None  #: The fraction of the time for which it got a core when it wanted one.

    monitor_port_error: str = ""  #: Why it can't reach a port that rank 0 has opened as the coordinator does.
    monitor_error: str = ""  #: Why the failure guard did not start although all ranks could.
    has_monitor: bool | None = None
    #: The programs through which Slurm's signal must pass, and the signals that each survives.
    wrappers: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_in_step: bool | None = None

    # Only rank 0 asks Slurm, as only rank 0 of a job does.
    slurm_job: str = ""
    scontrol_error: str = ""
    is_batch_job: bool | None = None
    may_requeue: bool | None = None
    signal_option: str = ""  #: The value of ``--signal``, where it can be seen.
    batch_shell_signals: Sequence[int] | None = None  #: Those that the batch script survives.
    time_limit_s: int | None = None
    has_time_limit: bool | None = None
    seconds_left: int | None = None
    time_limit_error: str = ""
    kill_wait_s: int | None = None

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
