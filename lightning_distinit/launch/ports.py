"""Derives a port from a job's id, so that all its ranks agree on it and concurrent jobs differ."""

import zlib

# Above the ports of most services; below torchrun's defaults (29400, 29500), Kubernetes' node ports
# and the kernel's ephemeral range. The span is prime, so that no stride repeats early.
_FIRST = 10_000
_SPAN = 19_391
# About the square root of the span. Jobs fewer than this many ids apart share no port in this many steps.
_STEPS_PER_JOB = 139
_SPARE_STRIDE = 6_469


def port_for_step(job_id: int, step_id: int) -> int:
    return _FIRST + (job_id * _STEPS_PER_JOB + step_id) % _SPAN


def port_for_name(job: str) -> int:
    return _FIRST + zlib.crc32(job.encode(errors="replace")) % _SPAN


def with_spares(port: int) -> tuple[int, ...]:
    """A derived port, followed by the two that rank 0 tries if that one is busy."""
    return tuple(_FIRST + (port - _FIRST + spare * _SPARE_STRIDE) % _SPAN for spare in range(3))
