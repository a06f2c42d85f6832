"""Turns a new process into a coordinator or a rank monitor, as the settings on standard input say."""

import json
import os
import socket
import sys
from collections.abc import Callable


def _prepare() -> Callable[[], None]:
    settings = json.load(sys.stdin)
    role = settings.pop("role")
    sockets = {name: socket.socket(fileno=number) for name, number in settings.pop("sockets").items()}
    if role == "coordinator":
        from lightning_distinit.monitor.coordinator import Coordinator

        return Coordinator(sockets["listener"], **settings).serve
    from lightning_distinit.monitor.rank_monitor import RankMonitor

    return RankMonitor(sockets, **settings).serve


def start() -> Callable[[], None]:
    """Returns the event loop, in a child. All that can fail comes first, while the rank awaits our status."""
    serve = _prepare()
    if os.fork():  # As nobody's child, we don't meet the user's os.wait() or clean-up of children.
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return serve
