"""Starts the coordinator and this rank's monitor, and connects to them."""

import errno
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
from lightning_distinit.compat.child_processes import hide_helpers_from_wait
from lightning_distinit.helper_process import start_helper
from lightning_distinit.launch import Launch
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.monitor.client import MonitorClient, RankSockets
from lightning_distinit.monitor.connection import Connection, keep_alive
from lightning_distinit.monitor.introspection import is_interactive
from lightning_distinit.monitor.messages import Exited, Hello, Ready
from lightning_distinit.monitor.process_tree import has_only_helpers
from lightning_distinit.monitor.step_counter import map_step, new_step_file
from lightning_distinit.monitor.wire import decode
from lightning_distinit.options import GUARDS_OPTIONS, Options
from lightning_distinit.rendezvous.join import Exchange
from lightning_distinit.session import Session

_SECONDS_TO_START = 30.0
# Our package's folder comes last, as site-packages may hold an old backport of a standard module.
_BOOT = """import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
try:
    from lightning_distinit.monitor.main import start
    serve = start()
except Exception as error:
    print(f"{type(error).__name__}: {error}")
    sys.exit(1)
serve()"""


def start_monitors(
    session: Session, launch: Launch, exchange: Exchange, children: Sequence[int], options: Options
) -> str | None:
    """See to it that all ranks have a monitor, or none. Returns a notice if they can't have one."""
    monitor = session.monitor
    if monitor and launch.world_size < monitor.world_size:  # This rank goes on alone for a while.
        return None
    # A lone rank has nobody to tell or to agree with.
    is_wanted = options.failure_guard and (launch.world_size > 1 or any(_options_in_use(options, 1)))
    is_ready = monitor is not None and monitor.has_coordinator and monitor.world_size == launch.world_size
    all_want, all_ready = exchange(
        [is_wanted, is_ready], lambda sent: [list(map(all, zip(*sent, strict=True)))] * len(sent)
    )
    if not (all_want and all_ready):
        session.leave_monitors()
    if not all_want or all_ready:
        return None
    if problem := _connect(session, launch, exchange, children):
        return _notice(problem, options, launch.world_size)
    if os.getpid() == 1 and session.is_first("adopted helpers"):
        hide_helpers_from_wait(session.undo, has_only_helpers)
    return None


def _options_in_use(options: Options, world_size: int) -> list[str]:
    """Those that are set and need monitors. A lone rank can save on a signal without."""
    names = [name for name in GUARDS_OPTIONS if world_size > 1 or name != "preemption_checkpoint"]
    return [name for name in names if getattr(options, name) is not None]


def _notice(problem: str, options: Options, world_size: int) -> str:
    lost = "".join(f" {name} has no effect." for name in _options_in_use(options, world_size))
    if world_size > 1:
        lost += " Failures, signals and requeueing are handled as without this package."
    return f"The failure guard is off: {problem}.{lost} To do without it, pass failure_guard=False."


def _connect(session: Session, launch: Launch, exchange: Exchange, children: Sequence[int]) -> str | None:
    """Give the session its monitor. If any rank can't have one, all ranks return the reason."""
    endpoint, problem = None, None if exit_status.is_supported() else "it needs Linux with glibc"
    with ExitStack() as opened:
        try:
            endpoint = _start_coordinator(opened, launch) if launch.rank == 0 and not problem else None
        except OSError as error:
            problem = f"rank 0 can't start the coordinator ({error})"
        endpoint = exchange(endpoint, lambda sent: [sent[0]] * len(sent))
        try:
            if endpoint and not problem:
                sockets = _start_rank_monitor(opened, launch, endpoint, children)
                session.monitor = MonitorClient(sockets, launch.rank, launch.world_size)
                sockets.opened.push(opened.pop_all())
        except (OSError, RuntimeError) as error:  # RuntimeError: no more threads can start.
            problem = f"rank {launch.rank} can't start its monitor ({error})"
    if problem := exchange(problem, lambda sent: [next(filter(None, sent), None)] * len(sent)):
        session.leave_monitors()
    return problem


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
            step_file = monitors_ends.enter_context(new_step_file()).fileno()
            step = map_step(step_file)
            rank = {"rank": launch.rank, "host": socket.gethostname(), "pid": os.getpid()}
            _spawn(
                "monitor",
                theirs,
                [step_file],
                **rank,
                children=list(children),
                coordinator_host=endpoint["host"],
                is_interactive=is_interactive(),
                world_size=launch.world_size,
                step_file=step_file,
            )
        _wait_until_ready(ours["control"])
    except OSError:
        coordinator.send(Exited(0))
        raise
    ours["signals"].setblocking(False)
    return RankSockets(Connection(ours.pop("control")), coordinator, ExitStack(), step, **ours)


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
    if failure.errno in (errno.EMFILE, errno.ENFILE):
        raise failure
    raise OSError(f"no answer from port {endpoint['port']} of rank 0, which every node must reach: {failure}")


def _wait_until_ready(connection: socket.socket) -> None:
    """Reads that one message, and nothing that follows it."""
    connection.settimeout(_SECONDS_TO_START)
    with connection.makefile("rb", buffering=0) as stream:
        answer = stream.readline(100)
    connection.settimeout(None)
    if decode(answer) != Ready():
        raise OSError("the helper process did not answer")


def _spawn(
    role: str, sockets: dict[str, socket.socket], files: Sequence[int] = (), /, **settings: object
) -> None:
    numbers = {name: connection.fileno() for name, connection in sockets.items()}
    problem = start_helper(
        [sys.executable, "-S", "-c", _BOOT, str(Path(__file__).parents[2])],
        [*numbers.values(), *files],
        json.dumps({"role": role, "sockets": numbers, **settings}).encode(),
        has_stderr=role != "coordinator",  # The coordinator may outlive rank 0, and hold its pipe open.
    )
    if problem:
        raise OSError(problem)
