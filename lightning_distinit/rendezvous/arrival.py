"""A rank's arrival: it finds the others, hands in its card, and learns its seat."""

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
from lightning_distinit.launch import Launch
from lightning_distinit.launch.request import Request
from lightning_distinit.rendezvous import address
from lightning_distinit.rendezvous.meeting import Meeting
from lightning_distinit.rendezvous.roster import Card, Seating, seat
from lightning_distinit.rendezvous.store import Venue

Exchange = Callable[[object, Callable[[list[Any]], Sequence[object]]], Any]
_venue: Venue | None = (
    None  # Rank 0's store must outlive the meeting, as the process group goes on to use it.
)
latest_meeting: Meeting | None = None
"""Set once this rank has reached the store, even if others never do. Another thread may look at it."""


@dataclass(frozen=True)
class Arrival:
    launch: Launch
    """With nothing left unknown."""
    seating: Seating
    exchange: Exchange
    """For further rounds, as ``Meeting.exchange``."""
    store: dist.Store | None
    """For the process group; ``None`` if there is one already."""


def arrive(
    launch: Launch,
    request: Request,
    timeout: timedelta,
    *,
    backend: str = "",
    gpus: Sequence[tuple[str, str]] = (),
    cpus: str = "",
) -> Arrival:
    """Every rank must call this. If one of them can't be right, all raise the same ``LaunchError``."""
    global _venue, latest_meeting
    meeting = None
    if dist.is_initialized():
        _check_existing_group(launch)
        host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        if not host and _venue and launch.world_size == 1:  # A process that trains alone keeps no exports.
            host, port = _venue.host, str(_venue.port)
        launch = replace(launch, main_port=int(port) if port.isdecimal() else None)
    else:
        launch = address.complete(launch, timeout.total_seconds())
        meeting = latest_meeting = Meeting(launch, timeout.total_seconds())
        _venue = meeting.venue
        _venue.store.set_timeout(timeout)
        host, launch = _venue.host, replace(launch, main_port=_venue.port)
    card = Card(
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
    )

    def decide(cards: list[Any]) -> list[object]:
        return [vars(seating) for seating in seat([Card(**fields) for fields in cards], launch)]

    exchange = meeting.exchange if meeting else _exchange_in_group
    seating = Seating(**exchange(asdict(card), decide))
    return Arrival(seating.applied_to(launch), seating, exchange, meeting.store if meeting else None)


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
