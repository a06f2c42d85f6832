"""Scripts that check what the package loads and changes. This module imports nothing of it at the top."""

import logging
import os
import signal
import sys
from pathlib import Path


def draw_the_machine_and_a_plan():
    from lightning_distinit.cli import main

    assert main(["topology"]) == main(["plan"]) == 0
    assert not {"torch", "lightning"} & sys.modules.keys()


def _state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    logs = list(logging.root.handlers), logging.getLogRecordFactory()
    return dict(os.environ), os.sched_getaffinity(0), list(Path("/proc/self/task").iterdir()), handlers, logs


def show_the_launch():
    before, contacts = _state(), []
    watched = ("socket.connect", "socket.getaddrinfo", "subprocess.Popen")
    sys.addaudithook(lambda event, _: event in watched and contacts.append(event))
    from lightning_distinit.cli import main

    assert main(["env"]) == 0
    assert _state() == before and not contacts
    assert not {"torch", "lightning", "loguru", "pynvml"} & set(sys.modules)
