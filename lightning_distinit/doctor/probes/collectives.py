"""Times the process group and verifies its results. Every rank must make the same calls.

When elapsed time decides whether to repeat, the ranks agree on it first, so none is left in a collective.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

_MIB = 1 << 20
_ROW = 1024
_PERIOD = 13
_SECONDS_FOR_LATENCY = 0.3
_SECONDS_FOR_SIZE = 0.3
_SECONDS_FOR_LINK = 0.3
#: If one node's link is this many times slower than the best, all links are timed again.
_RETRY_RATIO = 2.0
_LINK_PASSES = 3


def barrier(device: torch.device) -> None:
    _all_max([0.0], device)


def all_reduce(device: torch.device) -> dict[str, Any]:
    """Time all-reduce and check every sum. The inputs are small integers, which add exactly in any order."""
    rank, size = dist.get_rank(), dist.get_world_size()
    own = ((torch.arange(_ROW) + rank) % _PERIOD).float().to(device)
    sums = [sum((start + other) % _PERIOD for other in range(size)) for start in range(_PERIOD)]
    expected = torch.tensor(sums, dtype=torch.float32)[torch.arange(_ROW) % _PERIOD].to(device)
    wrong = 0

    def once(rows: int, width: int = _ROW) -> float:
        nonlocal wrong
        data = own[:width].repeat(rows, 1)
        barrier(device)
        seconds = _timed(partial(dist.all_reduce, data), device)
        wrong += not bool((data == expected[:width]).all())
        return seconds

    once(1)  # The first call opens the connections.
    if size == 1:
        return {"wrong_sums": wrong}
    latencies = _repeat(partial(once, 1, 2), 40, _SECONDS_FOR_LATENCY, device)
    length, most = _MIB, _largest_message(device)
    while True:
        times = _repeat(partial(once, length // (4 * _ROW)), 5, _SECONDS_FOR_SIZE, device)
        seconds = min(_all_max(times, device))  # Each all-reduce takes as long as its slowest rank.
        if 4 * length > most or 4 * seconds > _SECONDS_FOR_SIZE:
            break
        length *= 4
    return {
        "wrong_sums": wrong,
        "latency_us": statistics.median(latencies) * 1e6,
        "bus_gb_per_s": bus_bandwidth(length, seconds, size) / 1e9,
        "all_reduce_bytes": length,
    }


def bus_bandwidth(length: int, seconds: float, world_size: int) -> float:
    """The rate at which each rank must send and receive in any all-reduce, as nccl-tests defines it."""
    return length / seconds * 2 * (world_size - 1) / world_size


def links(device: torch.device, node: int, num_nodes: int, is_leader: bool) -> dict[str, Any]:
    """Time transfers between neighbouring nodes, since an all-reduce can't show which node is slow."""
    rank = dist.get_rank()
    leaders = [int(n) for n in _all_max([rank * (at == node) * is_leader for at in range(num_nodes)], device)]
    length = min(_largest_message(device), (64 if device.type == "cuda" else 2) * _MIB)
    out, back = (torch.zeros(length // 4, device=device) for _ in range(2))
    best = 0.0

    def exchange(peer: int) -> None:
        # A send is done once the kernel has buffered it. The peer's second message shows that it has arrived.
        for count in (len(out), 1):
            steps = [dist.P2POp(dist.isend, out[:count], peer), dist.P2POp(dist.irecv, back[:count], peer)]
            for work in dist.batch_isend_irecv(steps):
                work.wait()

    def once(peer: int | None) -> float:
        barrier(device)
        return math.inf if peer is None else _timed(partial(exchange, peer), device)

    for _ in range(_LINK_PASSES):
        for partners in ring_rounds(num_nodes):
            peer = leaders[partners[node]] if is_leader and node in partners else None
            best = max(best, length / min(_repeat(partial(once, peer), 6, _SECONDS_FOR_LINK, device)))
        rates = _all_max([best * (at == node) for at in range(num_nodes)], device)
        if min(rates) * _RETRY_RATIO > max(rates):
            break
    return {"link_gb_per_s": rates[node] / 1e9}


def ring_rounds(count: int) -> list[dict[int, int]]:
    """Each node's partner in each round, so that it is paired once with each neighbour in a ring."""
    rounds = [[(first, first + 1) for first in range(start, count - 1, 2)] for start in (0, 1)]
    if count > 2:
        rounds += [[]] * (count % 2)
        rounds[-1].append((count - 1, 0))
    return [dict([*pairs, *((second, first) for first, second in pairs)]) for pairs in rounds if pairs]


def _largest_message(device: torch.device) -> int:
    """The largest size to time, in bytes. It is a power of two, and the same on all ranks."""
    most = min(256 * _MIB, torch.cuda.mem_get_info(device)[0] // 8) if device.type == "cuda" else 16 * _MIB
    return 1 << -int(_all_max([1 - max(most, _MIB).bit_length()], device)[0])


def _repeat(measure: Callable[[], float], most: int, seconds: float, device: torch.device) -> list[float]:
    """Measure at least twice, because the first call may include set-up."""
    start, results = time.monotonic(), [measure(), measure()]
    while len(results) < most and _all_max([time.monotonic() - start], device)[0] < seconds:
        results.append(measure())
    return results


def _all_max(values: Sequence[float], device: torch.device) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float32, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _timed(action: Callable[[], object], device: torch.device) -> float:
    """Time ``action``. The device must be idle first, as it is after a barrier."""
    start = time.perf_counter()
    action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
