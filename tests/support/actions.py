"""Things that a rank can do to itself, and files by which ranks and tests wait for each other.

Wrap a library's function in one of your own before you pass it to a rank. A pickle of ``os._exit`` itself,
for example, would give the rank the original and not the package's replacement.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

from tests.support import internals

LONG = 600
"""Longer than any test waits."""


def mark(name):
    """Leave the file mark.NAME, which holds this process's id."""
    Path(f".{os.getpid()}").write_text(str(os.getpid()))
    Path(f".{os.getpid()}").replace(f"mark.{name}")


def wait_for(name):
    while not Path(f"mark.{name}").exists():
        time.sleep(0.01)


def carry_on():
    """Do nothing. As a scenario's action, it still leaves the place's mark."""


def sleep(seconds):
    time.sleep(seconds)


def idle():
    time.sleep(LONG)


def spin():
    while True:
        pass


def hold_gil(seconds=LONG):
    libc = ctypes.PyDLL(None)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Other threads still take them.
    libc.usleep(int(seconds * 1e6))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def barrier():
    import torch.distributed as dist

    dist.barrier()


def boom():
    raise ValueError("the user's own bug")


def sys_exit(status):
    sys.exit(status)


def os_exit(status):
    os._exit(status)


def segfault():
    ctypes.string_at(0)


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def linger():
    """Start a thread that keeps the interpreter from exiting, and shorten the time that it gets."""
    internals.set_deadline("THREADS", 2)
    threading.Thread(target=idle).start()


def kill_a_worker():
    multiprocessing.active_children()[0].kill()
    idle()


def wait_for_agreed_stop():
    """Return once the ranks have agreed on a stop. This rank then stops at its next boundary."""
    deadline = time.monotonic() + 40
    while not internals.has_agreed_to_stop():
        assert time.monotonic() < deadline, "the ranks agreed on no stop"
        time.sleep(0.005)


def ask_to_stop(number=signal.SIGTERM):
    kill(number)
    wait_for_agreed_stop()
