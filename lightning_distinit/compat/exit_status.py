"""The end of the process, where Python has no hook that learns the status of ``sys.exit``.

glibc does: it calls each ``on_exit`` handler with the status and one pointer, the newest handler first.
"""

import ctypes
import functools
import os
import socket
from contextlib import ExitStack, suppress
from typing import NoReturn

from lightning_distinit.compat.patching import patch


def is_supported() -> bool:
    return hasattr(os, "sched_getaffinity") and hasattr(ctypes.CDLL(None), "on_exit")


class ExitReporter:
    """Writes the exit status to a socket as one byte, and delays the exit until the other end answers.

    ``fputc`` takes just the arguments of an ``on_exit`` handler, and a second handler waits in ``fgetc``.
    ``os._exit`` runs no handler, so it is wrapped.
    """

    def __init__(self, undo: ExitStack, connection: socket.socket) -> None:
        self._descriptor = os.dup(connection.fileno())
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p
        self._out, self._back = (
            ctypes.c_void_p(libc.fdopen(self._descriptor, mode)) for mode in (b"w", b"r")
        )
        libc.setbuf(self._out, None)
        self.register()
        undo.callback(self._disconnect)
        exit_at_once = os._exit

        @functools.wraps(exit_at_once)
        def report_and_exit(status: int) -> NoReturn:
            try:
                self.report(status)
            finally:  # A signal's handler may raise while it waits.
                exit_at_once(status)

        patch(undo, os, "_exit", report_and_exit)

    def register(self) -> None:
        """Put our handlers ahead of all that glibc has so far."""
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["fgetc"], self._back, None)
        libc.on_exit(libc["fputc"], self._out)

    def report(self, status: int) -> None:
        with suppress(OSError):
            os.write(self._descriptor, bytes([status & 0xFF]))
            os.read(self._descriptor, 1)

    def _disconnect(self) -> None:
        """glibc's handlers can't be removed, so their descriptor is pointed at /dev/null."""
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, self._descriptor, inheritable=False)
        os.close(null)


def skip_native_cleanup() -> None:
    """Let Python exit with its own status, although a thread is stuck in C++. This has no undo."""
    with suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.fflush(None)
        libc.on_exit(libc["_exit"], None)  # Native destructors would block where that thread did.
        # If the thread comes free while Python is finalising, C++ would abort the process. Park it instead.
        ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"](libc["pause"])
