"""Times this rank's own device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from lightning_distinit.doctor.records import ENOUGH_CORE_SHARE

_INTERVAL_SECONDS = 0.3
_MIN_INTERVALS, _MAX_INTERVALS = 3, 10
_COPY_BYTES = 64 << 20


def on_cpu() -> dict[str, Any]:
    """Time matrix products on one thread, so that ranks with different core counts can be compared."""
    size = 192
    work = 2 * size**3 / 1e9
    torch.set_num_threads(1)
    left, right, out = (torch.rand(size, size) for _ in range(3))
    torch.mm(left, right, out=out)
    rates, shares, by_cpu_time, share = list[float](), [0.0], 0.0, 0.0
    while len(rates) < (_MIN_INTERVALS if share >= ENOUGH_CORE_SHARE else _MAX_INTERVALS):
        count, start = 0, time.perf_counter()
        cpu_start, process_start = time.thread_time(), time.process_time()
        while (wall := time.perf_counter() - start) < _INTERVAL_SECONDS:
            torch.mm(left, right, out=out)
            count += 1
        cpu = time.thread_time() - cpu_start
        rates.append(count * work / wall)
        by_cpu_time = max(by_cpu_time, count * work / cpu if cpu else 0.0)
        # The time that the doctor's own threads take is no loss to a job.
        shares.append(min(1.0, (time.process_time() - process_start) / wall))
        share = sorted(shares)[-2]  # Not the best: in its last interval, a rank's rivals may have finished.
    return {"gflops": rates, "cpu_time_gflops": by_cpu_time or None, "core_share": share or None}


def on_gpu(device: torch.device) -> dict[str, Any]:
    size, batch = 4096, 8
    left, right, out = (torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(3))

    def products() -> None:
        for _ in range(batch):
            torch.mm(left, right, out=out)

    _gpu_seconds(products)  # Loads cuBLAS.
    rates = []
    for _ in range(_MIN_INTERVALS):
        start, times = time.perf_counter(), [_gpu_seconds(products)]
        while time.perf_counter() - start < _INTERVAL_SECONDS:
            times.append(_gpu_seconds(products))
        rates.append(batch * 2 * size**3 / 1e9 / statistics.median(times))
    return {"gflops": rates}


def prepare_copy(device: torch.device) -> Callable[[], dict[str, Any]]:
    """Pin the buffer, which is slow, and return the measurement for the ranks to run in turn."""
    source = torch.zeros(_COPY_BYTES, dtype=torch.uint8).pin_memory()
    target = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=device)

    def measure() -> dict[str, Any]:
        seconds = min(_gpu_seconds(lambda: target.copy_(source, non_blocking=True)) for _ in range(16))
        return {"copy_gb_per_s": _COPY_BYTES / seconds / 1e9}

    return measure


def _gpu_seconds(action: Callable[[], object]) -> float:
    """Time ``action`` with CUDA events, so that a busy CPU doesn't make the GPU look slow."""
    event: Any = torch.cuda.Event
    start, end = event(enable_timing=True), event(enable_timing=True)
    start.record()
    action()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
