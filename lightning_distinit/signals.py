"""This process's signal handlers. They only pass a signal on: no handler ever runs a collective."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FrameType
from typing import Any


class SignalHandlers:
    """Our handlers, and those that they replaced, which go on being called."""

    def __init__(self) -> None:
        self.is_kept_for_exit = False
        """After a stop the handlers stay, so that a second signal can't spoil the exit."""
        self._on_signal: Callable[[int], None] = lambda number: None
        self._earlier: dict[int, Any] = {}
        self._wakeup: int | None = None
        self._pid = 0
        self._forking = threading.local()

    def install(
        self, numbers: Collection[int], on_signal: Callable[[int], None], wakeup: socket.socket | None
    ) -> None:
        """Handle these signals. Only the main thread can.

        A Python handler waits for the main thread, which may be stuck. But Python writes each signal's number
        to ``wakeup`` at once. With that socket, Ctrl-C is handled too, unless the user does so.
        """
        if not is_main_thread():
            return
        self.restore()
        self._on_signal, self._pid = on_signal, os.getpid()
        is_ctrl_c_plain = wakeup is not None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        for number in (*numbers, *[signal.SIGINT] * is_ctrl_c_plain):
            self._earlier[number] = signal.signal(number, self._handle)
        if wakeup is not None:
            if (other := signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)) == -1:
                self._wakeup = wakeup.fileno()
            else:  # An event loop has it.
                signal.set_wakeup_fd(other)

    def handles(self, number: int) -> bool:
        return signal.getsignal(number) == self._handle

    def restore(self) -> None:
        if not is_main_thread():
            return
        if self._wakeup is not None and (other := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(other)
        for number, earlier in self._earlier.items():
            if self.handles(number):
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        self._earlier, self._wakeup, self.is_kept_for_exit = {}, None, False

    def ignore_at_exit(self) -> None:
        """Python drops its handlers before the process has ended, and a late signal would set the status."""
        for number in self._earlier.keys() - {signal.SIGINT}:
            if self.is_kept_for_exit and self.handles(number):
                signal.signal(number, signal.SIG_IGN)

    def block_for_fork(self) -> None:
        """Until a child has dropped our handlers, a signal to it would be lost, and count as the rank's."""
        if self._earlier:
            self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            signal.pthread_sigmask(signal.SIG_BLOCK, list(self._earlier))

    def unblock_after_fork(self) -> None:
        if (mask := vars(self._forking).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self._on_signal(number)
        if callable(earlier := self._earlier.get(number)):
            earlier(number, frame)


@dataclass
class WorkerShield:
    """How this rank's loader workers treat the stop signals. ``run/workers.py`` applies it."""

    signals: frozenset[int] = frozenset()
    shared_flag: Any = None
    """A byte in shared memory, which is set while the rank is in a run."""
    is_hurried: bool = False
    """After an exception or a stop, we don't wait out torch's five seconds for each worker that is stuck."""

    def switch(self, is_on: bool) -> None:
        self.is_hurried = self.is_hurried and not is_on
        if self.shared_flag is not None:
            self.shared_flag.value = is_on


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
