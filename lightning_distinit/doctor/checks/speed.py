"""Checks for ranks that are clearly slower than their peers or get part of a core, and for a slow network.

A rank's best measurement is compared with its peers' median, so that one noisy sample can't get it reported.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from lightning_distinit.doctor.checks.placement import sharing_cores, sharing_gpus
from lightning_distinit.doctor.records import ENOUGH_CORE_SHARE, Finding, Record
from lightning_distinit.doctor.wording import count, figure, grouped, hosts, machines, numbers, sentence, who
from lightning_distinit.errors import few

#: How many times slower than its peers a rank must be to be reported. GPUs of one model differ by about a
#: tenth, a busy sibling hyperthread halves a CPU's speed, and timings on a busy machine are noisier still.
_GPU, _COPY, _CPU, _BUSY_CPU, _GPU_LINK, _CPU_LINK = 1.3, 1.6, 2.5, 4.0, 2.5, 5.0
_BUSY_BELOW = 0.7
_WAITS = "Every step of the job waits for its slowest rank."
_EXCLUDE = "Leave the node out with --exclude, and tell the administrator."

_Metric = Callable[[Record], float]
#: A slow rank, its own measurement, and its peers' median.
_Slow = tuple[Record, float, float]


def check(records: Sequence[Record]) -> Iterator[Finding]:
    yield from _compute(records)
    yield from _copies(records)
    yield from _links(records)
    yield from _sockets(records)
    yield from _adapters(records)


def _compute(records: Sequence[Record]) -> Iterator[Finding]:
    sharing = set(numbers(sharing_gpus(records)))
    timed = [record for record in records if record.gflops and record.rank not in sharing]
    on_gpu, starved, weak = list[_Slow](), list[_Slow](), list[_Slow]()
    for peers in grouped(timed, lambda record: record.model).values():
        if peers[0].gpu:
            on_gpu += _slower(peers, _best, _usual, _GPU)
        elif peers := [record for record in peers if record.cpu_time_gflops]:
            # The fraction of the time in which a rank had its CPU doesn't depend on the kind of core.
            fractions = [_usual(record) / _by_cpu_time(record) for record in peers]
            margin = _BUSY_CPU if statistics.median_high(fractions) < _BUSY_BELOW else _CPU
            starved += _slower(
                peers, lambda r: _best(r) / _by_cpu_time(r), lambda r: _usual(r) / _by_cpu_time(r), margin
            )
            weak += _slower([r for r in peers if not r.is_hybrid], _by_cpu_time, _by_cpu_time, _CPU)
    if on_gpu:
        fix = f"Look for another process or throttling with nvidia-smi -q -d PIDS,PERFORMANCE. {_EXCLUDE}"
        yield _finding("slow-compute", on_gpu, records, "computed at", "GFLOP/s", _WAITS, fix)
    if starved:
        in_percent = [(record, 100 * own, 100 * usual) for record, own, usual in starved]
        fix = (
            "Look for other processes on those CPUs with top, or for a CPU quota. Ask for --exclusive nodes."
        )
        yield _finding("slow-compute", in_percent, records, "got to compute", "% of the time", _WAITS, fix)
    if weak:
        fix = f"Check the CPUs' frequency and temperature. {_EXCLUDE}"
        yield _finding("slow-compute", weak, records, "computed at", "GFLOP/s of CPU time", _WAITS, fix)
    yield from _core_shares(records, {record.rank for record, _, _ in starved})


def _core_shares(records: Sequence[Record], reported: set[int]) -> Iterator[Finding]:
    """This needs no peers, so it holds when all ranks are slow. It leaves out ranks that have a finding."""
    short, quotas = list[Record](), list[str]()
    for node in machines(records):
        known = reported.union(numbers(sharing_cores(node)[0]))
        low = [r for r in node if (r.core_share or 1) < ENOUGH_CORE_SHARE and r.rank not in known]
        short += low
        if low and (quota := low[0].cpu_quota) and quota < len(node):
            quotas.append(f"On {low[0].host} it is {figure(quota)} CPUs, for {count(len(node), 'rank')}.")
    if not short:
        return
    worst = min(short, key=lambda record: record.core_share or 1)
    seen = f"{sentence(who(short))} got {'as little as ' * (len(short) > 1)}{worst.core_share:.0%} of a core"
    if worst.gflops and worst.cpu_time_gflops:
        seen += (
            f": rank {worst.rank} computed at {figure(_best(worst))} GFLOP/s at best, against"
            f" {figure(worst.cpu_time_gflops)} GFLOP/s while it had the core"
        )
    yield Finding(
        "partial-core",
        "warning",
        numbers(short),
        f"{seen}.",
        f"Something else takes the rest of the time, so the rank computes and feeds any GPU slowly. {_WAITS}",
        f"Raise the CPU quota (docker --cpus, or the pod's CPU limit). {quotas[0]}"
        if quotas
        else "Look with top for other processes on those CPUs, and for time that a hypervisor steals (st)."
        " Ask for --exclusive nodes, and leave out --oversubscribe and --overlap.",
    )


def _copies(records: Sequence[Record]) -> Iterator[Finding]:
    def rate(record: Record) -> float:
        return record.copy_gb_per_s or 0.0

    groups = grouped(filter(rate, records), lambda record: record.model).values()
    if slow := [one for peers in groups for one in _slower(peers, rate, rate, _COPY)]:
        why = f"Its batches take longer to arrive. {_WAITS}"
        fix = f"Check the PCIe link's width with nvidia-smi -q, and that its CPUs are next to it. {_EXCLUDE}"
        yield _finding("slow-copy", slow, records, "copied to the GPU at", "GB/s", why, fix)


def _links(records: Sequence[Record]) -> Iterator[Finding]:
    def rate(record: Record) -> float:
        return record.link_gb_per_s or 0.0

    nodes = grouped(filter(rate, records), lambda record: record.node_rank)
    margin = _GPU_LINK if records[0].backend == "nccl" else _CPU_LINK
    # Two nodes have only one link, so neither can be blamed.
    if len(nodes) > 2 and (leaders := _slower([node[0] for node in nodes.values()], rate, rate, margin)):
        slow = [(record, own, usual) for leader, own, usual in leaders for record in nodes[leader.node_rank]]
        why = "An all-reduce is as slow as its slowest link."
        fix = f"Check the link's rate with ibstat or ethtool. {_EXCLUDE}"
        yield _finding("slow-link", slow, records, "exchanged data with other nodes at", "GB/s", why, fix)


def _sockets(records: Sequence[Record]) -> Iterator[Finding]:
    on_sockets = [record for record in records if record.network == "Socket"]
    if on_sockets and len(machines(records)) > 1 and all(record.infiniband for record in records):
        one = on_sockets[0]
        causes = [
            f"{name}={value}"
            for name in ("NCCL_IB_DISABLE", "NCCL_NET")
            if (value := one.variables.get(name, "0")) != "0"
        ]
        yield Finding(
            "nccl-sockets",
            "warning",
            numbers(on_sockets),
            f"NCCL uses sockets on {hosts(on_sockets)}, though InfiniBand is up ({few(one.infiniband)}).",
            "Between nodes, sockets are often many times slower.",
            f"Unset {' and '.join(causes)}."
            if causes
            else "Install libibverbs (rdma-core), give a container /dev/infiniband, and check that any"
            " NCCL_IB_HCA names those adapters. See NCCL_DEBUG=INFO.",
        )


def _adapters(records: Sequence[Record]) -> Iterator[Finding]:
    """Compare only nodes with the same model and number of GPUs, as others may have other adapters."""
    sizes = Counter(record.node_rank for record in records)
    placed = [record for record in records if record.backend == "nccl" and record.model]
    for alike in grouped(placed, lambda record: (record.model, sizes[record.node_rank])).values():
        most = max(len(record.infiniband) for record in alike)
        if short := [record for record in alike if len(record.infiniband) < most]:
            fewest = min(len(record.infiniband) for record in short)
            yield Finding(
                "infiniband-down",
                "warning",
                numbers(short),
                f"Fewer InfiniBand adapters are up on {hosts(short)} than on like nodes: {fewest} against"
                f" {most}.",
                "An all-reduce is as slow as its slowest node, and can fail if one has no InfiniBand at all.",
                f"Check the ports with ibstat. {_EXCLUDE}",
            )


def _slower(peers: Sequence[Record], own: _Metric, usual: _Metric, margin: float) -> list[_Slow]:
    """The ranks ``margin`` times slower than the upper median, which holds even if half of them are slow."""
    if len(peers) < 2:
        return []
    typical = statistics.median_high(map(usual, peers))
    return [(record, own(record), typical) for record in peers if own(record) * margin < typical]


def _best(record: Record) -> float:
    return max(record.gflops)


def _usual(record: Record) -> float:
    return statistics.median(record.gflops)


def _by_cpu_time(record: Record) -> float:
    return record.cpu_time_gflops or 0.0


def _finding(
    name: str, slow: Sequence[_Slow], records: Sequence[Record], verb: str, unit: str, why: str, fix: str
) -> Finding:
    group = [record for record, _, _ in slow]
    _, own, usual = min(slow, key=lambda one: one[1] / one[2])
    affected = {record.host for record in group}
    is_whole = len(group) > len(affected) and len(group) == sum(record.host in affected for record in records)
    subject = f"All of {who(group)}" if is_whole else sentence(who(group))
    unit = unit if unit.startswith("%") else f" {unit}"
    least = "as little as " * (len({one[1] for one in slow}) > 1)
    seen = f"{subject} {verb} {least}{figure(own)}{unit}, against {figure(usual)}{unit} for the rest."
    return Finding(name, "warning", numbers(group), seen, why, fix)
