"""Starts the guard's helper processes, and connects this rank to the hub."""

import json
import os
import secrets
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_distinit.ending.helpers.wire import Line, keep_alive
from lightning_distinit.launch import Launch
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous.arrival import Exchange
from lightning_distinit.rendezvous.spawning import start_helper

_SECONDS_TO_START = 30.0
# The fork makes the helper nobody's child, so the user's os.wait() and clean-up of children don't meet it.
_BOOT = """import os, sys
if os.fork(): os._exit(0)
sys.path[0] = sys.argv[1]
import lightning_distinit.ending.helpers.__main__"""


@dataclass
class Channels:
    """This rank's ends of its sockets."""

    control: Line
    status: socket.socket
    signals: socket.socket
    crash: socket.socket
    # A helper that dies alone must not look like a dead rank, so the rank holds its network sockets too.
    hub: Line
    listener: socket.socket | None

    def close(self) -> None:
        for held in (
            self.control.socket,
            self.status,
            self.signals,
            self.crash,
            self.hub.socket,
            self.listener,
        ):
            if held is not None:
                held.close()


def enlist(launch: Launch, exchange: Exchange, children: list[int]) -> Channels | str:
    """Every rank must call this. All get their channels, or all get the reason why not."""
    listener, channels, invitation, problem = None, None, None, None
    try:
        if launch.rank == 0:
            listener, invitation = _start_hub(launch)
    except OSError as error:
        problem = f"rank 0 can't start its hub: {error}"
    invitation = exchange(invitation, lambda sent: [sent[0]] * len(sent))
    try:
        if invitation:
            channels = _start_sentinel(launch, invitation, listener, children)
    except OSError as error:
        problem = f"rank {launch.rank} can't reach the hub on port {invitation['port']} of rank 0: {error}"
    problem = exchange(problem, lambda sent: [next(filter(None, sent), None)] * len(sent))
    if channels and not problem:
        return channels
    if channels:
        channels.control.send("departing")
        channels.status.send(b"\0")
        channels.close()
    elif listener:
        listener.close()
    return str(problem)


def _start_hub(launch: Launch) -> tuple[socket.socket, dict[str, Any]]:
    if launch.world_size == 1:
        listener = socket.create_server((LOOPBACK, 0))
    else:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=both)
    secret = secrets.token_hex(16)
    _spawn({"role": "hub", "secret": secret, "world_size": launch.world_size}, {"listener": listener})
    return listener, {"host": socket.gethostname(), "port": listener.getsockname()[1], "secret": secret}


def _start_sentinel(
    launch: Launch, invitation: dict[str, Any], listener: socket.socket | None, children: list[int]
) -> Channels:
    hub = _join_hub(launch, invitation)
    pairs = {name: socket.socketpair() for name in ("control", "status", "signals", "crash")}
    ours = {name: pair[0] for name, pair in pairs.items()}
    for end in ours.values():
        end.settimeout(None)  # Whatever the user's default is.
    channels = Channels(Line(ours.pop("control")), hub=hub, listener=listener, **ours)
    settings = {
        "role": "sentinel",
        "rank": launch.rank,
        "pid": os.getpid(),
        "children": children,
        "host": socket.gethostname(),
        "hub_host": invitation["host"],
        "hub_address": hub.socket.getpeername()[:2],
    }
    try:
        try:
            _spawn(settings, {"hub": hub.socket, **{name: pair[1] for name, pair in pairs.items()}})
        finally:
            for _, theirs in pairs.values():
                theirs.close()
        _expect(channels.control.socket, "ready")
    except OSError:
        hub.send("exited", status=0)
        channels.close()
        raise
    return channels


def _join_hub(launch: Launch, invitation: dict[str, Any]) -> Line:
    # Under torchrun, the main address need not be rank 0's.
    hosts = (
        [LOOPBACK] if launch.rank == 0 else [launch.main_address or invitation["host"], invitation["host"]]
    )
    for host in dict.fromkeys(hosts):
        try:
            line = Line(socket.create_connection((host, invitation["port"]), _SECONDS_TO_START))
            line.send("hello", rank=launch.rank, host=socket.gethostname(), secret=invitation["secret"])
            _expect(line.socket, "welcome")
        except OSError as error:
            failure = error
        else:
            keep_alive(line.socket)
            return line
    raise failure


def _expect(connection: socket.socket, kind: str) -> None:
    """Read that one message, and nothing that follows it."""
    connection.settimeout(_SECONDS_TO_START)
    with connection.makefile("rb", buffering=0) as stream:
        answer = stream.readline(100)
    connection.settimeout(None)
    if kind.encode() not in answer:
        raise OSError("the helper process did not answer")


def _spawn(settings: dict[str, Any], sockets: dict[str, socket.socket]) -> None:
    numbers = {name: connection.fileno() for name, connection in sockets.items()}
    start_helper(
        [sys.executable, "-S", "-c", _BOOT, str(Path(__file__).parents[2])],
        list(numbers.values()),
        json.dumps({**settings, "sockets": numbers}).encode(),
        has_stderr=settings["role"] != "hub",  # It may outlive rank 0.
    )
