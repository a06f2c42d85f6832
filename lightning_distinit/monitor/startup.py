"""Starts the coordinator and this rank's monitor, and connects to them."""

import json
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning_distinit.compat import exit_status
from lightning_distinit.helper_process import start_helper
from lightning_distinit.launch import Launch
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.monitor.client import MonitorClient, RankSockets
from lightning_distinit.monitor.connection import Connection, keep_alive
from lightning_distinit.monitor.messages import Exited, Hello, Leaving, Ready, decode
from lightning_distinit.rendezvous.join import Exchange
from lightning_distinit.session import Session

_SECONDS_TO_START = 30.0
# The fork makes the process nobody's child, so the user's os.wait() and clean-up of children don't meet it.
_BOOT = """import os, sys
if os.fork(): os._exit(0)
sys.path[0] = sys.argv[1]
import lightning_distinit.monitor.__main__"""


def start_monitors(
    session: Session, launch: Launch, exchange: Exchange, children: Sequence[int], *, is_wanted: bool
) -> str | None:
    """See to it that all ranks have a monitor, or none. Returns a notice if they can't have one."""
    monitor = session.monitor
    if monitor and launch.world_size < monitor.world_size:  # This rank goes on alone for a while.
        return None
    is_wanted = is_wanted and exit_status.is_supported()
    is_ready = monitor is not None and monitor.has_coordinator and monitor.world_size == launch.world_size
    all_want, all_ready = exchange(
        [is_wanted, is_ready], lambda sent: [list(map(all, zip(*sent, strict=True)))] * len(sent)
    )
    if not (all_want and all_ready):
        session.leave_monitors()
    if not all_want or all_ready:
        return None
    sockets = _connect(launch, exchange, children)
    if isinstance(sockets, str):
        return (
            f"The failure guard is off, and with it any stall_timeout and preemption_checkpoint: {sockets}."
            " Let the nodes reach each other's ports, or pass failure_guard=False."
        )
    session.monitor = MonitorClient(sockets, launch.rank, launch.world_size)
    return None


def _connect(launch: Launch, exchange: Exchange, children: Sequence[int]) -> RankSockets | str:
    """All ranks get their sockets, or all get the reason why not."""
    endpoint, sockets, problem = None, None, None
    with ExitStack() as opened:
        try:
            endpoint = _start_coordinator(opened, launch) if launch.rank == 0 else None
        except OSError as error:
            problem = f"rank 0 can't start its coordinator: {error}"
        endpoint = exchange(endpoint, lambda sent: [sent[0]] * len(sent))
        try:
            sockets = _start_rank_monitor(opened, launch, endpoint, children) if endpoint else None
        except OSError as error:
            problem = f"rank {launch.rank} can't reach the coordinator on port {endpoint['port']}: {error}"
        problem = exchange(problem, lambda sent: [next(filter(None, sent), None)] * len(sent))
        if sockets and not problem:
            sockets.opened.push(opened.pop_all())
            return sockets
        if sockets:
            sockets.control.send(Leaving())
            sockets.status.send(b"\0")
    return str(problem)


def _start_coordinator(opened: ExitStack, launch: Launch) -> dict[str, Any]:
    if launch.world_size == 1:
        listener = socket.create_server((LOOPBACK, 0))
    else:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=both)
    opened.enter_context(listener)
    secret = secrets.token_hex(16)
    _spawn("coordinator", {"listener": listener}, secret=secret, world_size=launch.world_size)
    return {"host": socket.gethostname(), "port": listener.getsockname()[1], "secret": secret}


def _start_rank_monitor(
    opened: ExitStack, launch: Launch, endpoint: dict[str, Any], children: Sequence[int]
) -> RankSockets:
    coordinator = _join_coordinator(launch, endpoint)
    opened.enter_context(coordinator.socket)
    try:
        with ExitStack() as monitors_ends:
            ours, theirs = {}, {"coordinator": coordinator.socket}
            for name in ("control", "status", "signals", "crash"):
                ours[name], theirs[name] = socket.socketpair()
                opened.enter_context(ours[name]).settimeout(None)  # Whatever the user's default is.
                monitors_ends.enter_context(theirs[name])
            rank = {"rank": launch.rank, "host": socket.gethostname(), "pid": os.getpid()}
            _spawn("monitor", theirs, **rank, children=list(children), coordinator_host=endpoint["host"])
        _wait_until_ready(ours["control"])
    except OSError:
        coordinator.send(Exited(0))
        raise
    ours["signals"].setblocking(False)
    return RankSockets(Connection(ours.pop("control")), coordinator, ExitStack(), **ours)


def _join_coordinator(launch: Launch, endpoint: dict[str, Any]) -> Connection:
    # Under torchrun, the main address need not be rank 0's.
    hosts = [LOOPBACK] if launch.rank == 0 else [launch.main_address or endpoint["host"], endpoint["host"]]
    for host in dict.fromkeys(hosts):
        try:
            connection = Connection(socket.create_connection((host, endpoint["port"]), _SECONDS_TO_START))
            connection.send(Hello(launch.rank, socket.gethostname(), endpoint["secret"]))
            _wait_until_ready(connection.socket)
        except OSError as error:
            failure = error
        else:
            keep_alive(connection.socket)
            return connection
    raise failure


def _wait_until_ready(connection: socket.socket) -> None:
    """Reads that one message, and nothing that follows it."""
    connection.settimeout(_SECONDS_TO_START)
    with connection.makefile("rb", buffering=0) as stream:
        answer = stream.readline(100)
    connection.settimeout(None)
    if decode(answer) != Ready():
        raise OSError("the helper process did not answer")


def _spawn(role: str, sockets: dict[str, socket.socket], **settings: object) -> None:
    numbers = {name: connection.fileno() for name, connection in sockets.items()}
    start_helper(
        [sys.executable, "-S", "-c", _BOOT, str(Path(__file__).parents[2])],
        list(numbers.values()),
        json.dumps({"role": role, "sockets": numbers, **settings}).encode(),
        has_stderr=role != "coordinator",  # The coordinator may outlive rank 0, and hold its pipe open.
    )
