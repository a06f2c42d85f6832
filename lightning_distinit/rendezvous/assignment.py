"""Rank 0 assigns local ranks and GPUs from what all ranks report, or refuses an inconsistent launch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from lightning_distinit.errors import LaunchError
from lightning_distinit.gpu.assignment import assign
from lightning_distinit.launch import Launch
from lightning_distinit.launch.request import Request, check_request


@dataclass(frozen=True)
class RankInfo:
    """What a rank reports of itself at the rendezvous."""

    host: str
    boot: str = ""
    """Tells apart machines that go by one name."""
    local_rank: int | None = None
    node_rank: int | None = None
    devices: int | None = None
    num_nodes: int | None = None
    backend: str = ""
    gpus: Sequence[tuple[str, str]] = ()
    """The name and PCI id of each GPU that it may take."""
    nccl_host: str = ""
    """``NCCL_HOSTID``: NCCL takes ranks that differ in it to be on different machines."""
    cpus: str = ""
    found_at: str = ""
    """The name under which it reached rank 0."""
    remote_ip: str = ""
    """The IP address at which it reached rank 0, if that is on another host."""


@dataclass
class RankAssignment:
    """A rank's node, local rank and GPU, as rank 0 has assigned them."""

    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    most_ranks_per_node: int
    main_address: str
    gpu: int | None = None
    """A position among the GPUs that the rank reported."""
    sees_all_gpus: bool = True
    neighbours: Sequence[tuple[int, str | None, str]] = ()
    """Local rank, PCI id and allowed CPUs of each rank on its machine, itself included."""
    own_index: int = 0
    """Its own position among the neighbours."""
    notices: list[str] = field(default_factory=list)
    main_ip: str = ""
    """An IP address of rank 0's that works between the hosts. It is empty if the job has only one host."""

    def applied_to(self, launch: Launch) -> Launch:
        return replace(
            launch,
            local_rank=self.local_rank,
            local_world_size=self.local_world_size,
            node_rank=self.node_rank,
            num_nodes=self.num_nodes,
            most_ranks_per_node=self.most_ranks_per_node,
            main_address=self.main_address,
            hosts="",
        )


def assign_ranks(infos: Sequence[RankInfo], launch: Launch) -> list[RankAssignment]:
    """Takes and gives one entry per rank. Raises ``LaunchError`` if the ranks can't form one job."""
    _check_backends(infos)
    nodes = _nodes(infos)
    most = max(map(len, nodes))
    # The name that worked from another machine is the one to pass on.
    address = next((info.found_at for info in infos if info.host != infos[0].host), infos[0].found_at)
    by_rank = {
        rank: RankAssignment(local_rank, len(ranks), node_rank, len(nodes), most, address)
        for node_rank, ranks in enumerate(nodes)
        for local_rank, rank in enumerate(ranks)
    }
    assignments = [by_rank[rank] for rank in range(len(infos))]
    any_remote_ip = next(filter(None, (info.remote_ip for info in infos)), "")
    for info, assignment in zip(infos, assignments, strict=True):
        assignment.main_ip = info.remote_ip or any_remote_ip
        check_request(Request(info.devices, info.num_nodes), assignment.applied_to(launch), is_for_all=True)
    for ranks in _machines(infos):
        ranks.sort(key=lambda rank: (assignments[rank].node_rank, assignments[rank].local_rank))
        _share_gpus([rank for rank in ranks if infos[rank].gpus], infos, assignments, launch.launcher)
        neighbours = [
            (assignments[r].local_rank, _gpu(infos[r], assignments[r])[1], infos[r].cpus) for r in ranks
        ]
        for position, rank in enumerate(ranks):
            assignments[rank].neighbours, assignments[rank].own_index = neighbours, position
    return assignments


def _check_backends(infos: Sequence[RankInfo]) -> None:
    for rank, info in enumerate(infos):
        if info.backend != infos[0].backend:
            raise LaunchError(
                f"The ranks differ in their backend: rank 0 on {infos[0].host} would use {infos[0].backend},"
                f" but rank {rank} on {info.host} would use {info.backend}. One of them may see no GPU. Give"
                " every rank a GPU, or set the Trainer's accelerator."
            )


def _nodes(infos: Sequence[RankInfo]) -> list[list[int]]:
    """The ranks of each node, by local rank. The launcher's numbers hold where they are whole."""

    def is_numbered(ranks: list[int]) -> bool:
        return {infos[rank].local_rank for rank in ranks} == set(range(len(ranks)))

    declared = _grouped(range(len(infos)), lambda rank: infos[rank].node_rank)
    if set(declared) == set(range(len(declared))) and all(map(is_numbered, declared.values())):
        nodes = [declared[node_rank] for node_rank in range(len(declared))]
    else:
        nodes = _machines(infos)
    return [sorted(n, key=lambda rank: infos[rank].local_rank or 0) if is_numbered(n) else n for n in nodes]


def _machines(infos: Sequence[RankInfo]) -> list[list[int]]:
    return list(_grouped(range(len(infos)), lambda rank: (infos[rank].host, infos[rank].boot)).values())


def _share_gpus(
    ranks: list[int], infos: Sequence[RankInfo], assignments: list[RankAssignment], launcher: str
) -> None:
    visible = [[name for name, _ in infos[rank].gpus] for rank in ranks]
    for rank, position in zip(ranks, assign(visible), strict=True):
        assignments[rank].gpu = position
    taken = {_gpu(infos[rank], assignments[rank])[0] for rank in ranks}
    for rank, names in zip(ranks, visible, strict=True):
        assignments[rank].sees_all_gpus = taken <= set(names)

    together = _grouped(ranks, lambda rank: (_gpu(infos[rank], assignments[rank])[0], infos[rank].nccl_host))
    for first, second, *_ in (sharers for sharers in together.values() if len(sharers) > 1):
        info = infos[first]
        fix = "Start one rank per GPU"
        fix += " (srun --ntasks-per-node=N --gpus-per-node=N)." if launcher == "slurm" else "."
        if "nccl" in info.backend:
            raise LaunchError(
                f"On {info.host}, rank {first} and rank {second} would use the same GPU"
                f" ({_gpu(info, assignments[first])[0]}), which NCCL refuses: {len(ranks)} ranks have"
                f" {len(taken)} to choose from. {fix} Check CUDA_VISIBLE_DEVICES and devices too."
            )
        assignments[second].notices.append(f"Several ranks share one GPU. Unless you meant it: {fix}")

    count = len({name for names in visible for name in names})
    # torchrun's count is typed for this very run, but one rank may be a platform's, which counts nodes.
    counts_tasks = launcher in ("slurm", "openmpi", "hydra", "mvapich", "flux", "jsrun", "pals", "submitit")
    may_be_unmeant = counts_tasks or (launcher == "torchrun" and len(ranks) == 1)
    if count > len(taken) and may_be_unmeant:
        option = f"--ntasks-per-node={count}" if launcher == "slurm" else f"{count} ranks per node"
        notice = f"Only {len(taken)} of a node's {count} GPUs are in use. To use all, launch with {option}."
        assignments[ranks[0]].notices.append(notice)


def _gpu(info: RankInfo, assignment: RankAssignment) -> tuple[str | None, str | None]:
    return (None, None) if assignment.gpu is None else info.gpus[assignment.gpu]


def _grouped(ranks: Sequence[int], key: Callable[[int], Hashable]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return groups
