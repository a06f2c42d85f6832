"""The front end for plain torch."""

import logging
import multiprocessing
import sys
import weakref
from dataclasses import replace
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlsplit

import torch
import torch.distributed as dist

from lightning_distinit import session, startup, teardown
from lightning_distinit.errors import LaunchError
from lightning_distinit.integrations import script
from lightning_distinit.integrations.script import DistInfo, ScriptStart
from lightning_distinit.launch import Launch
from lightning_distinit.options import Duration, Options, parse_duration
from lightning_distinit.parallel import collectives, seeding
from lightning_distinit.run import loop

_log = logging.getLogger("lightning_distinit")


def init(
    backend: str | None = None,
    timeout: Duration = startup.DEFAULT_TIMEOUT,
    seed: int | None = None,
    launcher: str | None = None,
    init_method: str | None = None,
    *,
    start_method: str | None = None,
    auto_requeue: bool = True,
    requeue_signal: int | str | None = None,
    **options: Any,
) -> DistInfo:
    """Join the job, take a device and its cores, and make the process group. Call it on every rank.

    Args:
        backend: By default NCCL where there is a GPU, else gloo. Without NCCL, the device is the CPU.
        timeout: For the other ranks to arrive, and for each collective.
        seed: For Python, NumPy and torch, the same on all ranks.
        launcher: Forces a launcher, as ``DISTINIT_LAUNCHER`` does.
        init_method: A ``tcp://`` or ``file://`` URL at which torch makes the group, in place of our address.
        start_method: For ``multiprocessing``, unless one has been set.
        auto_requeue: Whether a Slurm job that reports its steps requeues itself on ``requeue_signal``.
        requeue_signal: By name or number. SIGUSR1 by default.
        options: Those of ``AffinityDDPStrategy``, except ``preemption_checkpoint``.
    """
    own, chosen = session.current(), Options.without_trainer(options)
    timeout = parse_duration("timeout", timeout)
    loop_config = loop.LoopConfig.parse(chosen, auto_requeue, requeue_signal)
    own.teardown.wait_until_destroyed(timeout.total_seconds())
    _check_backend(backend)
    _set_start_method(start_method)
    if seed is not None:
        seeding.set_seed(seed)
    earlier = own.script_starts.get("init")
    if earlier and earlier.group and dist.is_initialized() and earlier.group() is dist.group.WORLD:
        if earlier.is_inherited:
            raise LaunchError(
                "This process was forked after init(), and so has a copy of its parent's group. Call init()"
                " only in the workers, or shutdown() before they start, or use the start method 'spawn'."
            )
        if options and chosen != earlier.options:
            _log.warning("lightning-distinit: init() has run already, so %s has no effect.", options)
        return earlier.info

    launch = script.read_launch(launcher)
    backend = (backend or _usual_backend()).lower()
    if init_method not in (None, "env://") and not dist.is_initialized():
        _connect_at(init_method, launch, backend, timeout)
        launch = replace(script.read_launch(None), main_port=None)
    loop.prepare(own, loop_config)
    info = script.start(launch, chosen, backend, timeout)
    startup.make_group(own, backend, timeout)
    startup.adopt_group(own, timeout)
    assert dist.group.WORLD is not None
    own.script_starts["init"] = ScriptStart(info, chosen, group=weakref.ref(dist.group.WORLD))
    return info


def shutdown(*, synchronize: bool = False, exit_process: bool = False) -> None:
    """Destroy the process group now, within a deadline. Without this call, that happens at exit.

    While an exception is being handled, as in a ``finally`` block, both options are ignored: the other ranks
    are not at the barrier, and the error must show.

    Args:
        synchronize: Wait for all ranks first.
        exit_process: Wait for all ranks, then exit with status 0 at once, with no destroy and no ``atexit``.
    """
    error = sys.exc_info()[1]
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    if (synchronize or exit_process) and not has_failed:
        if dist.is_initialized():
            collectives.barrier()
        if exit_process:
            teardown.exit_at_once()
    session.current().leave_group(has_failed=has_failed)


def _usual_backend() -> str:
    if not dist.is_initialized():
        return "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    # A group that was made with no backend has one for each kind of device.
    name = str(dist.get_backend())
    return dist.get_backend_config() if name == "undefined" else name


def _check_backend(backend: object) -> None:
    if backend is None:
        return
    names = [part.rpartition(":")[2] for part in str(backend).lower().split(",")]
    if not isinstance(backend, str) or not all(dist.is_backend_available(name) for name in names):
        raise ValueError(f"backend={backend!r} is not available in this build of torch. Leave it out.")
    if dist.is_initialized() and not all(name in _usual_backend() for name in names):
        raise LaunchError(
            f"backend={backend!r}, but a process group exists with {_usual_backend()}. Leave backend out, or"
            " call shutdown() first."
        )


def _set_start_method(method: str | None) -> None:
    if method is None:
        return
    if method not in (methods := multiprocessing.get_all_start_methods()):
        raise ValueError(f"start_method={method!r} is not a choice. Use one of {', '.join(methods)}.")
    if multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method(method)


def _connect_at(url: object, launch: Launch, backend: str, timeout: timedelta) -> None:
    if not isinstance(url, str) or "://" not in url:
        raise ValueError(f"init_method={url!r} is not a URL. Use 'tcp://host:port' or 'file:///path', say.")
    query = parse_qs(urlsplit(url).query)
    rank = -1 if "rank" in query else launch.rank
    world_size = -1 if "world_size" in query else launch.world_size
    dist.init_process_group(backend, url, timeout=timeout, rank=rank, world_size=world_size)
