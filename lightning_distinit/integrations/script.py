"""The start of a script that has no Trainer: one rank in each process, and nobody to start more."""

import multiprocessing
import os
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_distinit import logs, session, startup
from lightning_distinit.errors import LaunchError, shorten
from lightning_distinit.launch import Launch, exports, publishing
from lightning_distinit.launch.request import Request, own_gpus, unused_allocation
from lightning_distinit.options import Options
from lightning_distinit.parallel import backends
from lightning_distinit.run import loop
from lightning_distinit.run.run import Run, RunConfig


@dataclass(frozen=True)
class DistInfo:
    """This process's place in the job."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    device: torch.device
    backend: str
    launcher: str

    @property
    def is_main(self) -> bool:
        return self.rank == 0


@dataclass(frozen=True)
class ScriptStart:
    """A call of ``init`` or ``setup``, kept so that a second call gives the same answer."""

    info: DistInfo
    options: Options
    pid: int = field(default_factory=os.getpid)
    group: "weakref.ref[dist.ProcessGroup] | None" = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the caller, and has been given another rank since."""
        if self.pid == os.getpid():
            return False
        launch = session.current().detect_launch()
        return launch.is_external and (launch.rank, launch.world_size) != (
            self.info.rank,
            self.info.world_size,
        )


def read_launch(launcher: str | None) -> Launch:
    """If a process group exists, its ranks hold."""
    own, is_worker = session.current(), multiprocessing.parent_process() is not None
    if launcher:
        own.force_launcher(launcher)
        if not dist.is_initialized():
            exports.retract(os.environ)  # Those of an earlier group.
    elif is_worker and {"RANK", "WORLD_SIZE"} <= os.environ.keys() and own.detect_launch().per_node:
        own.force_launcher("torchrun")  # The script has started its own ranks, and numbered them.
    launch = publishing.claim_launch(own.launch_variables())
    if launch.per_node:
        launch = _one_rank_per_node(launch)
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
        is_same = (launch.rank, launch.world_size) == (rank, world_size)
        return launch if is_same else Launch("none", rank, world_size)
    return launch if launch.is_external else _alone(launch, is_worker=is_worker)


def _one_rank_per_node(launch: Launch) -> Launch:
    if launch.num_nodes == 1 or launch.local_world_size != 1:
        return replace(launch, per_node=False, launcher="none")
    launch = replace(launch, per_node=False, most_ranks_per_node=1)
    if (gpus := torch.cuda.device_count()) <= 1:
        return launch
    warning = (
        f"{launch.launcher} starts one process on each node, so only 1 of a node's {gpus} GPUs is in use. To"
        f" use all, start the script with torchrun --nproc-per-node={gpus}."
    )
    return replace(launch, warnings=(*launch.warnings, warning))


def _alone(launch: Launch, *, is_worker: bool) -> Launch:
    """Nobody has numbered the ranks. That must not make copies of processes that are meant as one job."""
    is_meant = "DISTINIT_LAUNCHER" in session.current().launch_variables()
    if launch.world_size > 1 or (os.environ.get("WORLD_SIZE", "1") not in ("", "1") and not is_meant):
        names = [
            name for name in ("LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE") if name in os.environ
        ]
        raise LaunchError(
            f"{', '.join(f'{name}={shorten(os.environ[name])}' for name in names)} shows that this is one of"
            " several processes, but RANK and WORLD_SIZE don't say which. Set both, or start the script with"
            " torchrun, srun or mpirun. If Lightning starts the ranks, leave out init() and setup(): the"
            " strategy does their work."
        )
    warning = unused_allocation(1, 1, os.environ)
    if is_worker and "MASTER_PORT" in os.environ and not is_meant:
        warning = (
            "This worker process has MASTER_PORT but no RANK, so it runs as a job of its own. For one job,"
            " set RANK and WORLD_SIZE in each worker first. If you mean copies, pass launcher='none'."
        )
    return replace(launch, warnings=(*launch.warnings, warning)) if warning else launch


def start(launch: Launch, options: Options, backend: str, timeout: timedelta) -> DistInfo:
    """Do everything up to the process group."""
    own = session.current()
    own.consistency_checks = options.consistency_checks
    if options.configure_logging:
        logs.configure_for(launch.rank)
    devices = devices_for(backend, launch)
    config = startup.StartConfig(
        launch, options, Request(), devices, backend, timeout, own.threads.users_size()
    )
    with publishing.temporarily() if launch.world_size == 1 and not launch.is_external else nullcontext():
        launch, device = startup.start_rank(own, config)
    begin_run(options)
    place = (launch.local_rank or 0, launch.local_world_size or 1, launch.node_rank or 0)
    return DistInfo(launch.rank, launch.world_size, *place, device, backend, launch.launcher)


def begin_run(options: Options) -> None:
    """Until the script reports a step, its run only watches for stalls."""
    own = session.current()
    if own.monitor and options.stall_timeout:
        while own.runs and not own.runs[-1].config.has_steps:
            own.runs[-1].end()
        Run(own).begin(RunConfig(options.stall_timeout, has_steps=False), own.monitor)


def begin_fabric_run(options: Options, environment: object) -> None:
    """Only a ``SLURMEnvironment`` has settings for requeueing."""
    requeueing = getattr(environment, "auto_requeue", False), getattr(environment, "requeue_signal", None)
    loop.prepare(session.current(), loop.LoopConfig.parse(options, *requeueing))
    begin_run(options)


def devices_for(backend: str, launch: Launch) -> Sequence[torch.device]:
    """Those that this rank may take."""
    if "nccl" not in backend:
        return [torch.device("cpu")]
    if not torch.cuda.is_available():
        raise LaunchError(f"backend={backend!r} needs a GPU, and this rank sees none. Leave backend out.")
    if dist.is_initialized():  # The user may have chosen already.
        if known := backends.group_device():
            return [known]
        if torch.cuda.is_initialized() and torch.cuda.current_device():  # type: ignore[no-untyped-call]
            return [torch.device("cuda", torch.cuda.current_device())]
    return [torch.device("cuda", index) for index in own_gpus(range(torch.cuda.device_count()), launch)]
