"""Starts the failure guard as a job does, and leaves it again. Every rank must call ``try_guard``."""

import socket
import threading
from contextlib import suppress
from typing import Any

from lightning_distinit.doctor import privacy
from lightning_distinit.launch import Launch
from lightning_distinit.monitor.startup import start_monitors
from lightning_distinit.options import Options
from lightning_distinit.rendezvous.join import Exchange
from lightning_distinit.session import Session

_SECONDS_TO_CONNECT = 4.0


def try_guard(session: Session, launch: Launch, exchange: Exchange) -> dict[str, Any]:
    """Try a port first. A job waits for up to a minute on one that is blocked, and names only one rank."""
    endpoint = exchange(_listen() if launch.rank == 0 else None, lambda sent: [sent[0]] * len(sent))
    problem = ""
    if endpoint and launch.rank and not launch.local_rank:  # One rank speaks for its node.
        problem = _connect([launch.main_address or endpoint[0], endpoint[0]], endpoint[1])
    if exchange(bool(problem), lambda sent: [any(sent)] * len(sent)):
        return {"has_monitor": False, "monitor_port_error": problem}
    try:
        notice = start_monitors(session, launch, exchange, (), Options())
        return {"has_monitor": notice is None, "monitor_error": privacy.redact(notice or "", 700)}
    finally:
        session.leave_monitors()  # After a failure they would end us before the report.


def _listen() -> tuple[str, int] | None:
    """Open a port that the kernel chooses, as the coordinator does. It stays open until the doctor exits."""

    def accept() -> None:  # Or a large job would fill the backlog, which looks like a firewall.
        with listener, suppress(OSError):
            while True:
                listener.accept()[0].close()

    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with suppress(OSError, RuntimeError):  # The guard will fail too, and say why.
        listener = socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=both)
        threading.Thread(target=accept, daemon=True).start()
        return socket.gethostname(), listener.getsockname()[1]
    return None


def _connect(hosts: list[str], port: int) -> str:
    problems = []
    for host in dict.fromkeys(hosts):
        try:
            socket.create_connection((host, port), _SECONDS_TO_CONNECT).close()
        except (OSError, UnicodeError) as error:
            problems.append(f"{host}:{port} ({getattr(error, 'strerror', None) or error})")
        else:
            return ""
    return " or ".join(problems)
