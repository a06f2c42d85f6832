"""Reads the ``mpiexec`` and ``aprun`` of Cray PALS. With one rank, Lightning starts the ranks."""

import re
import struct
from collections import Counter
from typing import Any, NamedTuple

from lightning_distinit.launch.launchers import unlaunched
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables, is_host

NAME = "pals"
PROGRAMS: tuple[str, ...] = ()
SIGNATURE = ("PALS_RANKID", "PALS_APID")

# The file that PALS_APINFO names holds C structs in the machine's own layout. Its header has a version and
# a total size, and then the entry size, offset and length of four tables: profiles, commands, ranks, nodes.
_HEADER = struct.Struct("iN" + "NNi" * 4)
_RANK_ENTRY = struct.Struct("iii")  # The local rank, the command and the node.
_NODE_ENTRY = struct.Struct("i64s")  # An id and the host name.


class _Layout(NamedTuple):
    """The local rank and node of every rank, and the host name of every node."""

    local_ranks: list[int]
    nodes: list[int]
    hosts: list[str]


def is_present(variables: Variables) -> bool:
    # Slurm and Flux imitate PALS for Cray's MPI. Slurm's application id is JOB.STEP.
    is_slurms = variables.has("SLURM_JOB_ID") and re.fullmatch(r"[0-9.]*", variables.peek("PALS_APID") or "")
    return variables.has("PALS_RANKID") and not is_slurms and not variables.has("FLUX_JOB_ID")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return ("PALS_RANKID",)


def read(variables: Variables, process: Process) -> Launch:
    rank = variables.required("PALS_RANKID")
    layout = _parse(process.apinfo or b"")
    launch = _from_layout(rank, layout, variables) if layout else _from_variables(rank, variables)
    return unlaunched.read(variables, "PALS started one rank.") if launch.world_size == 1 else launch


def _from_layout(rank: int, layout: _Layout, variables: Variables) -> Launch:
    variables.text("PALS_APINFO")
    if rank >= len(layout.nodes):
        raise variables.error("PALS_RANKID", f"is not below the {len(layout.nodes)} ranks in PALS_APINFO")
    counts = Counter(layout.nodes)  # In the order of each node's first rank, and without idle nodes.
    return Launch(
        NAME,
        rank,
        len(layout.nodes),
        local_rank=layout.local_ranks[rank],
        local_world_size=counts[layout.nodes[rank]],
        node_rank=list(counts).index(layout.nodes[rank]),
        num_nodes=len(counts),
        main_address=layout.hosts[layout.nodes[0]],
        most_ranks_per_node=max(counts.values()),
        job=_job(variables),
        reason="Cray PALS started this process.",
    )


def _from_variables(rank: int, variables: Variables) -> Launch:
    """For a container that can't see the file. PALS sets ``PMI_SIZE`` only for some kinds of PMI."""
    world_size = variables.number("PMI_SIZE", low=1)
    local_world_size = variables.number("PALS_LOCAL_SIZE", low=1)
    if world_size is None and (rank or local_world_size not in (None, 1)):
        raise variables.error(
            "PALS_RANKID" if rank else "PALS_LOCAL_SIZE",
            "shows several ranks of Cray PALS, but PMI_SIZE is not set and the file that PALS_APINFO names"
            " can't be read, so their number is unknown",
            "Mount that file's folder into the container, or give each process RANK, WORLD_SIZE, MASTER_ADDR"
            " and MASTER_PORT, or set DISTINIT_LAUNCHER=none to run independent copies.",
        )
    variables.check_below("PALS_RANKID", "PMI_SIZE")
    variables.check_below("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
    variables.check_below("PALS_LOCAL_SIZE", "PMI_SIZE", or_equal=True)
    return Launch(
        NAME,
        rank,
        world_size or 1,
        local_rank=variables.number("PALS_LOCAL_RANKID"),
        local_world_size=local_world_size,
        job=_job(variables),
        reason="Cray PALS started this process.",
    )


def _job(variables: Variables) -> str:
    application = variables.text("PALS_APID")
    return f"pals {application}" if application else ""


def _parse(data: bytes) -> _Layout | None:
    """``None`` unless the tables are complete and agree with each other, whatever the file's version."""
    try:
        header = _HEADER.unpack_from(data)
        ranks = _table(data, _RANK_ENTRY, *header[8:11])
        names = _table(data, _NODE_ENTRY, *header[11:14])
    except (struct.error, OverflowError):
        return None
    hosts = [name.partition(b"\0")[0].decode(errors="replace") for _, name in names]
    local_ranks, nodes = [entry[0] for entry in ranks], [entry[2] for entry in ranks]
    counts = Counter(nodes)
    is_numbered = set(zip(nodes, local_ranks, strict=True)) == {
        (node, local_rank) for node, count in counts.items() for local_rank in range(count)
    }
    has_hosts = all(0 <= node < len(hosts) and is_host(hosts[node]) for node in counts)
    return _Layout(local_ranks, nodes, hosts) if nodes and is_numbered and has_hosts else None


def _table(data: bytes, entry: struct.Struct, size: int, offset: int, count: int) -> list[tuple[Any, ...]]:
    if size < entry.size or offset + size * count > len(data):
        raise struct.error("the table doesn't fit the file")
    return [entry.unpack_from(data, offset + size * index) for index in range(count)]
