"""A process that holds a rank's PMI socket, and signs off for it: python pmi_keeper.py FD PID

Once a rank has used the socket, Hydra takes its closing without ``cmd=finalize`` for a crash, and kills the
node's other ranks. The rank can't send that itself: its own ``MPI_Init`` may still come, or the next program
of a wrapper script, and ``os._exit`` passes no hook.
"""

import fcntl
import os
import select
import sys
from contextlib import suppress

_MILLISECONDS_BETWEEN_LOOKS = 250
_MILLISECONDS_FOR_ANSWER = 5000


def keep(fd: int, pid: int) -> None:
    line = select.poll()
    line.register(fd, select.POLLHUP)  # What arrives is the rank's to read.
    while _is_running(pid):
        if line.poll(_MILLISECONDS_BETWEEN_LOOKS):  # The rank's own MPI has signed off, or Hydra has gone.
            return
    with suppress(OSError):
        fcntl.lockf(fd, fcntl.LOCK_EX)  # Each program of a wrapper has a keeper, and Hydra can't take two.
    with suppress(OSError):
        os.write(fd, b"cmd=finalize\n")
    line.poll(_MILLISECONDS_FOR_ANSWER)  # Hydra answers, and hangs up.


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:  # noqa: PTH123  # pathlib costs memory.
        return not stat.read().rpartition(b") ")[2].startswith(b"Z")
    return True


if __name__ == "__main__" and not os.fork():  # As nobody's child, it never meets the user's os.wait().
    os.dup2(2, 1)  # Whoever has started us waits for standard output to close.
    keep(*map(int, sys.argv[1:]))
