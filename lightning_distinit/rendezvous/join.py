"""Joins the rendezvous: this rank reports its host, GPUs and CPUs, and learns its place in the job."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch, publishing
from lightning_distinit.launch.request import Request
from lightning_distinit.rendezvous import address, interface
from lightning_distinit.rendezvous.assignment import RankAssignment, RankInfo, assign_ranks
from lightning_distinit.rendezvous.exchange import Rendezvous
from lightning_distinit.session import Session

Exchange = Callable[[object, Callable[[list[Any]], Sequence[object]]], Any]


@dataclass(frozen=True)
class RendezvousResult:
    """This rank's assignment, and a way to hold further rounds like ``Rendezvous.exchange``."""

    assignment: RankAssignment
    exchange: Exchange


def join(
    session: Session,
    launch: Launch,
    request: Request,
    timeout: timedelta,
    *,
    backend: str = "",
    gpus: Sequence[tuple[str, str]] = (),
    cpus: str = "",
) -> RendezvousResult:
    """Complete the launch, store it on the session, and export it. Every rank must call this.

    If the launch is inconsistent, all ranks raise the same ``LaunchError``.
    """
    exchange: Exchange = _exchange_in_group
    remote_ip = ""
    if dist.is_initialized():
        _check_existing_group(launch)
        host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        if not host and session.rendezvous and launch.world_size == 1:  # A lone process keeps no exports.
            host, port = session.rendezvous.handle.host, str(session.rendezvous.handle.port)
        launch = replace(launch, main_port=int(port) if port.isdecimal() else None)
    else:
        launch = address.complete(launch, timeout.total_seconds(), session.launcher_answers)
        rendezvous = Rendezvous(launch, timeout.total_seconds(), is_first=session.rendezvous is None)
        session.rendezvous = rendezvous
        rendezvous.handle.store.set_timeout(timeout)
        host, launch = rendezvous.handle.host, replace(launch, main_port=rendezvous.handle.port)
        exchange, remote_ip = rendezvous.exchange, rendezvous.handle.remote_ip
    info = RankInfo(
        host=socket.gethostname(),
        boot=_boot_id(),
        local_rank=launch.local_rank,
        node_rank=launch.node_rank,
        devices=request.devices,
        num_nodes=request.num_nodes,
        backend=backend,
        gpus=gpus,
        nccl_host=os.environ.get("NCCL_HOSTID", ""),
        cpus=cpus,
        found_at=host,
        remote_ip=remote_ip,
    )

    def decide(infos: list[Any]) -> list[object]:
        return [vars(one) for one in assign_ranks([RankInfo(**fields) for fields in infos], launch)]

    assignment = RankAssignment(**exchange(asdict(info), decide))
    session.launch = assignment.applied_to(launch)
    publishing.publish(session.launch)
    session.set_variables(interface.gloo_variables(assignment.main_ip))
    return RendezvousResult(assignment, exchange)


def _exchange_in_group(message: object, decide: Callable[[list[Any]], Sequence[object]]) -> Any:
    """A group notices a peer that has gone, which a store does not."""
    messages: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(messages, message)
    return decide(messages)[dist.get_rank()]


def _check_existing_group(launch: Launch) -> None:
    if (dist.get_rank(), dist.get_world_size()) != (launch.rank, launch.world_size):
        raise LaunchError(
            f"A process group exists in which this is rank {dist.get_rank()} of {dist.get_world_size()}, but"
            f" by the launch and the Trainer's devices it is rank {launch.rank} of {launch.world_size}. Use"
            " the same devices, or destroy that group first with torch.distributed.destroy_process_group()."
        )


def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
