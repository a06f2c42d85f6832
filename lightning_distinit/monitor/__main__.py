"""Runs a coordinator or a rank monitor, as the settings on standard input say. Never run by hand."""

import json
import socket
import sys


def _main() -> None:
    settings = json.load(sys.stdin)
    role = settings.pop("role")
    sockets = {name: socket.socket(fileno=number) for name, number in settings.pop("sockets").items()}
    if role == "coordinator":
        from lightning_distinit.monitor.coordinator import Coordinator

        Coordinator(sockets["listener"], **settings).serve()
    else:
        from lightning_distinit.monitor.rank_monitor import RankMonitor

        RankMonitor(sockets, **settings).serve()


_main()
