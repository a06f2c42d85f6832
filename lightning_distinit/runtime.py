"""The one place that orders the steps: meet, guard, place, tune the GPU, report, connect."""

import logging
import os
import socket
import sys
import weakref
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_distinit import placement, report, threads
from lightning_distinit.ending import guard, teardown
from lightning_distinit.errors import LaunchError
from lightning_distinit.gpu import identity, l2, nccl
from lightning_distinit.launch import Launch, publishing
from lightning_distinit.launch.request import Request
from lightning_distinit.options import Options
from lightning_distinit.ranges import format_ranges, parse_ranges
from lightning_distinit.rendezvous.arrival import Arrival, arrive

DEFAULT_TIMEOUT = timedelta(minutes=30)
_log = logging.getLogger("lightning_distinit")


@dataclass(frozen=True)
class Wish:
    """What a front end asks of the runtime."""

    launch: Launch
    options: Options
    request: Request
    devices: Sequence[torch.device]
    """Those that this rank may take."""
    backend: str
    timeout: timedelta | None
    users_threads: int | None
    children: Sequence[int] = ()
    """The process ids of ranks that this one has started."""


@dataclass(frozen=True)
class Started:
    launch: Launch
    device: torch.device
    sees_all_gpus: bool
    settled: report.Report


_pending_store: dist.Store | None = None
_own_group: "weakref.ref[dist.ProcessGroup] | None" = None
_said: set[str] = set()


def start(wish: Wish) -> Started:
    """Everything that must come before the process group. Safe to repeat, on all ranks together."""
    global _pending_store
    prepare_group()
    if wish.launch.world_size > 1:
        _dissolve_lone_group()
    position = wish.launch.rank if wish.launch.local_rank is None else wish.launch.local_rank
    usual = wish.devices[position % len(wish.devices)]
    is_cuda = usual.type == "cuda"
    if is_cuda and dist.is_initialized():
        torch.cuda.set_device(getattr(dist.group.WORLD, "bound_device_id", None) or usual)
    arrival = arrive(
        wish.launch,
        wish.request,
        wish.timeout or DEFAULT_TIMEOUT,
        backend=wish.backend,
        gpus=[identity.identify(device.index or 0) for device in wish.devices] if is_cuda else (),
        cpus=format_ranges(placement.allowed_cpus()),
    )
    launch, seating, _pending_store = arrival.launch, arrival.seating, arrival.store
    publishing.publish(launch)
    if notice := guard.join(
        launch, arrival.exchange, list(wish.children), is_wanted=wish.options.failure_guard
    ):
        seating.notices.append(notice)
    device = wish.devices[seating.local_rank % len(wish.devices) if seating.gpu is None else seating.gpu]
    settled = _settle(wish, arrival, device)
    arrival.exchange(asdict(settled), lambda sent: _announce(launch, wish.backend, sent))
    return Started(launch, device, seating.sees_all_gpus, settled)


def connect(started: Started, backend: str, timeout: timedelta | None) -> None:
    """Make the process group, unless there is one, and see to it that it is destroyed at exit."""
    global _own_group
    if dist.is_initialized():
        return
    _destroy_at_exit(started, timeout)
    try:
        dist.init_process_group(
            backend,
            store=_pending_store,
            rank=started.launch.rank,
            world_size=started.launch.world_size,
            timeout=timeout,
            device_id=None if started.device.type == "cpu" else started.device,
        )
    except RuntimeError as error:
        explain(started, error)
        raise
    assert dist.group.WORLD is not None
    _own_group = weakref.ref(dist.group.WORLD)
    adopt_group(started, timeout)


def spare_store(number: int) -> dist.Store | None:
    """An unused part of the meeting's store, for a group that another library makes."""
    return None if _pending_store is None else dist.PrefixStore(f"spare {number}", _pending_store)


def prepare_group() -> None:
    teardown.current()
    nccl.set_defaults(os.environ)


def adopt_group(started: Started, timeout: timedelta | None) -> None:
    """Look after the group that exists, whoever made it."""
    _destroy_at_exit(started, timeout)
    placement.calm_gloo()
    if guard.current:
        guard.current.hook_exceptions()


def watch_for_stalls(options: Options) -> None:
    """For a script with no Trainer, in which nothing tells a step from a pause."""
    if guard.current and options.stall_timeout:
        guard.current.begin_run(
            guard.Terms(stall_timeout=options.stall_timeout.total_seconds(), has_steps=False)
        )


def explain(started: Started, error: BaseException) -> None:
    if not started.sees_all_gpus and "SLURM_JOB_ID" in os.environ:
        nccl.explain_hidden_gpus(error)


def prepare_for_children(*, is_placing: bool) -> None:
    """Undo what an earlier run did to this process, so that the ranks it starts don't inherit that."""
    placement.release(from_openmp=is_placing)
    _dissolve_lone_group()


def _destroy_at_exit(started: Started, timeout: timedelta | None) -> None:
    ending = teardown.current()
    ending.device, ending.timeout = started.device, (timeout or DEFAULT_TIMEOUT).total_seconds()


def _settle(wish: Wish, arrival: Arrival, device: torch.device) -> report.Report:
    """Take this rank's cores, and only then make the CUDA context, whose threads and buffers follow them."""
    launch, seating, options = arrival.launch, arrival.seating, wish.options
    seats = [
        placement.RankResources(rank, pci, parse_ranges(cpus, "CPUs"))
        for rank, pci, cpus in seating.neighbours
    ]
    try:
        placed = placement.place(options.affinity, seats, seating.own_seat, launcher=launch.launcher)
    except ValueError as error:
        return report.Report(socket.gethostname(), str(device), "", 0, error=str(error))
    if size := wish.users_threads or placed.threads:
        threads.resize(size, is_users=wish.users_threads is not None)
    notices = [*launch.warnings, *seating.notices, *placed.notices]
    granularity = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if options.l2_fetch_granularity and torch.version.hip is None:
            torch.cuda.synchronize(device)  # In older torch, set_device(0) makes no context.
            granularity, notice = l2.apply(options.l2_fetch_granularity)
            notices += [notice] if notice else []
    cpus = format_ranges(placed.cpus)
    return report.Report(
        socket.gethostname(),
        str(device),
        cpus,
        torch.get_num_threads(),
        granularity,
        notices,
        numa=placed.numa,
    )


def _announce(launch: Launch, backend: str, sent: list[Any]) -> list[None]:
    reports = [report.Report(**fields) for fields in sent]
    for rank, one in enumerate(reports):
        if one.error:
            raise LaunchError(f"rank {rank} on {one.host}: {one.error}")
    if launch.rank == 0:
        table = report.table(launch, backend, reports)
        # Not through a handler: most scripts have none that would show it.
        if table not in _said and _log.level <= logging.INFO:
            print(table, file=sys.stderr, flush=True)
        _said.add(table)
        for notice, text in report.merged_notices(reports).items():
            if notice not in _said:
                _said.add(notice)
                _log.warning("lightning-distinit: %s", text)
    return [None] * len(reports)


def _dissolve_lone_group() -> None:
    """A one-rank group from our earlier run would be taken for the group of the next, larger one."""
    if (
        dist.is_initialized()
        and _own_group
        and _own_group() is dist.group.WORLD
        and dist.get_world_size() == 1
    ):
        dist.destroy_process_group()
