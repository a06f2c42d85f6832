"""Finds gloo's socket threads."""

import os
from pathlib import Path


def gloo_policies():
    """The scheduling policy of the main thread, and then those of the socket threads."""
    tasks = Path("/proc/self/task").iterdir()
    polling = [int(task.name) for task in tasks if (task / "comm").read_text() == "gloo_tcp_loop\n"]
    return [os.sched_getscheduler(thread) for thread in (os.getpid(), *polling)]
