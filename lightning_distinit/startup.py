"""Starts a rank, in this order: rendezvous, monitors, CPU binding, GPU, report, process group."""

import ctypes
import logging
import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_distinit import report
from lightning_distinit.compat import c10d, data_preparation
from lightning_distinit.errors import LaunchError
from lightning_distinit.gpu import identity, l2, nccl
from lightning_distinit.launch import Launch
from lightning_distinit.launch.request import Request
from lightning_distinit.monitor.messages import ReportTo
from lightning_distinit.monitor.startup import start_monitors
from lightning_distinit.options import Options
from lightning_distinit.parallel import backends
from lightning_distinit.placement.planner import RankResources
from lightning_distinit.ranges import format_ranges, parse_ranges
from lightning_distinit.rendezvous.assignment import RankAssignment
from lightning_distinit.rendezvous.join import join
from lightning_distinit.report import RankReport
from lightning_distinit.session import Session

DEFAULT_TIMEOUT = timedelta(minutes=30)
_log = logging.getLogger("lightning_distinit")


@dataclass(frozen=True)
class StartConfig:
    """What a front end asks for when it starts a rank."""

    launch: Launch
    options: Options
    request: Request
    devices: Sequence[torch.device]
    """Those that this rank may take."""
    backend: str
    timeout: timedelta
    users_threads: int | None
    children: Sequence[int] = ()
    """The process ids of ranks that this one has started."""
    problem_with: Callable[[torch.device], str | None] | None = None
    """Says why the front end can't work on the device that this rank is given. All ranks then raise that."""


def start_rank(session: Session, config: StartConfig) -> tuple[Launch, torch.device]:
    """Do all that must come before the process group. All ranks call this together, any number of times."""
    launch, devices = config.launch, config.devices
    teardown = session.teardown  # Made before the monitors, so that its exit handler runs after theirs.
    usual = devices[(launch.rank if launch.local_rank is None else launch.local_rank) % len(devices)]
    _abandon_inherited_group(session)
    if launch.world_size > 1 or (dist.is_initialized() and not backends.supports(usual)):
        teardown.destroy_lone_group()
    if usual.type == "cuda" and dist.is_initialized():
        torch.cuda.set_device(backends.group_device() or usual)  # The ranks will join through the group.
    joined = join(
        session,
        launch,
        config.request,
        config.timeout,
        backend=config.backend,
        gpus=[identity.identify(device.index or 0) for device in devices] if usual.type == "cuda" else (),
        cpus=format_ranges(session.binding.allowed_cpus()),
    )
    assert session.launch is not None
    launch, assignment = session.launch, joined.assignment
    if notice := start_monitors(
        session, launch, joined.exchange, config.children, config.options.under(launch)
    ):
        assignment.notices.append(notice)
    device = devices[assignment.local_rank % len(devices) if assignment.gpu is None else assignment.gpu]
    session.device, session.sees_all_gpus = device, _sees_all_gpus(assignment)
    session.report = _bind_rank(session, config, assignment, device)
    joined.exchange(asdict(session.report), partial(_announce, session, launch, config))
    return launch, device


def make_group(session: Session, backend: str, timeout: timedelta | None) -> None:
    """Make the process group on the rendezvous store, unless there is one.

    It passes no ``device_id``. That would hang torch 2.7.0.
    """
    if dist.is_initialized():
        return
    launch = session.launch
    assert launch is not None and session.rendezvous is not None
    with making_group(session, timeout):
        store = session.rendezvous.new_store()
        dist.init_process_group(
            backend, store=store, rank=launch.rank, world_size=launch.world_size, timeout=timeout
        )
    # A rank that exited now would make gloo raise on one that is still connecting.
    session.rendezvous.exchange(None, list)


@contextmanager
def making_group(session: Session, timeout: timedelta | None) -> Iterator[None]:
    """Surrounds code that makes the process group, which is ours to destroy from then on."""
    device = session.device
    assert device is not None
    session.teardown.expect_group(device, timeout or DEFAULT_TIMEOUT)
    with on_rendezvous_store(session):
        try:
            yield
        finally:
            if dist.is_initialized():
                session.teardown.note_own_group()
                if session.rendezvous and dist.group.WORLD is not None:
                    session.rendezvous.group = weakref.ref(dist.group.WORLD)
                adopt_group(session, timeout)
        if device.type == "cuda" and nccl.is_in_use() and not backends.bound_device():
            # Until the group has used a GPU, a plain barrier() guesses one from the global rank.
            dist.barrier(device_ids=[device.index])


@contextmanager
def on_rendezvous_store(session: Session) -> Iterator[None]:
    """A default group that is made in this block uses our store, and NCCL's errors get their likely cause."""
    with ExitStack() as undo:
        if session.launch and session.rendezvous:
            launch = session.launch
            c10d.supply_store(undo, session.rendezvous.new_store, launch.rank, launch.world_size)
        try:
            yield
        except RuntimeError as error:
            explain(session, error)
            raise


def adopt_group(session: Session, timeout: timedelta | None) -> None:
    """Look after the process group that exists, whoever has made it."""
    assert session.device is not None
    session.teardown.expect_group(session.device, timeout or DEFAULT_TIMEOUT)
    if dist.group.WORLD is not None and session.device.type != "cpu":
        session.group_devices[dist.group.WORLD] = session.device
    session.binding.watch_load()
    # Every rank runs such a block, and must get the same bits there, so no thread count changes.
    data_preparation.surround_first_blocks(session.undo, session.binding.widened, session.is_first)
    if session.monitor:
        session.monitor.hook_uncaught_exceptions()  # init_process_group has put a hook of its own on top.


def prepare_for_children(session: Session, *, is_placing: bool) -> None:
    """Undo what an earlier run did to this process, so that the ranks which it starts don't inherit that."""
    session.binding.release(from_openmp=is_placing)
    session.teardown.destroy_lone_group()


def explain(session: Session, error: BaseException) -> None:
    """Add the likely cause to an error of NCCL's."""
    if not session.sees_all_gpus and "SLURM_JOB_ID" in os.environ:
        nccl.explain_hidden_gpus(error)


def _abandon_inherited_group(session: Session) -> None:
    """A process that has trained alone may fork workers that train too. gloo's threads don't survive that."""
    rendezvous = session.rendezvous
    group = rendezvous.group() if rendezvous and rendezvous.group and rendezvous.pid != os.getpid() else None
    if group is not None and group is dist.group.WORLD and group.size() == 1 and dist.get_backend() == "gloo":
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # Its destructor would wait for those threads.
        dist.destroy_process_group()


def _sees_all_gpus(assignment: RankAssignment) -> bool:
    """The rendezvous knows only the GPUs that this rank may take, and it may see more than those."""
    return assignment.sees_all_gpus or identity.visible_pci_ids().issuperset(
        pci for _, pci, _ in assignment.neighbours if pci is not None
    )


def _bind_rank(
    session: Session, config: StartConfig, assignment: RankAssignment, device: torch.device
) -> RankReport:
    """Take this rank's cores, and only then make the CUDA context, whose threads and buffers follow them."""
    options, host = config.options, socket.gethostname()
    if config.problem_with and (problem := config.problem_with(device)):
        return RankReport(host, str(device), "", 0, error=problem)
    ranks = [
        RankResources(rank, pci, parse_ranges(cpus, "CPUs")) for rank, pci, cpus in assignment.neighbours
    ]
    try:
        placed = session.binding.bind(
            options.affinity, ranks, assignment.own_index, config.launch.launcher, config.children
        )
    except ValueError as error:
        return RankReport(host, str(device), "", 0, error=str(error))
    if size := config.users_threads or placed.threads:
        session.threads.resize(size, is_users=config.users_threads is not None)
    notices = [*config.launch.warnings, *assignment.notices, *placed.notices]
    granularity = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if options.l2_fetch_granularity and torch.version.hip is None:
            torch.cuda.synchronize(device)  # In older torch, set_device(0) makes no context.
            with suppress(OSError):  # The next call fails too, and says so.
                session.drivers_l2_sizes.setdefault(device, l2.granularity())
            granularity, notice = l2.apply(options.l2_fetch_granularity)
            notices += [notice] if notice else []
    cpus, threads = format_ranges(placed.cpus), torch.get_num_threads()
    return RankReport(host, str(device), cpus, threads, granularity, notices, numa=placed.numa)


def _announce(session: Session, launch: Launch, config: StartConfig, sent: list[Any]) -> list[None]:
    reports = [RankReport(**fields) for fields in sent]
    for rank, one in enumerate(reports):
        if one.error:
            raise LaunchError(f"rank {rank} on {one.host}: {one.error}")
    if launch.rank == 0:
        if session.monitor and (path := config.options.report_file):
            session.monitor.send(ReportTo(str(path), report.to_json(launch, config.backend, reports)))
        table = report.table(launch, config.backend, reports)
        # Not through a handler: most scripts have none that would show it.
        if session.is_first(table) and _log.level <= logging.INFO:
            with suppress(OSError, ValueError):  # The pipe is broken or closed, or the disk is full.
                print(table, file=sys.stderr, flush=True)
        for notice, text in report.merged_notices(reports).items():
            session.warn_once(text, key=notice)
    return [None] * len(reports)
