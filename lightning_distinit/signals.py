"""This process's signal handlers. They only pass a signal on: no handler ever runs a collective."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import FrameType
from typing import Any


@dataclass(eq=False)
class _Handler:
    """Each has its own ``earlier``, so that a user's handler which calls one of ours can't make a loop."""

    on_signal: Callable[[int], None] | None
    earlier: Any
    pid: int = field(default_factory=os.getpid)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.on_signal and os.getpid() == self.pid:
            self.on_signal(number)
        if callable(self.earlier):
            self.earlier(number, frame)


class SignalHandlers:
    """Our handlers, and those that they replaced, which go on being called."""

    def __init__(self) -> None:
        self.is_kept_for_exit = False
        """After a stop the handlers stay, so that a second signal can't spoil the exit."""
        self._handlers: dict[int, _Handler] = {}
        self._wakeup: int | None = None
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
        is_ctrl_c_plain = wakeup is not None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        for number in (*numbers, *[signal.SIGINT] * is_ctrl_c_plain):
            self._add(number, on_signal)
        if wakeup is not None:
            if (other := signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)) == -1:
                self._wakeup = wakeup.fileno()
            else:  # An event loop has it.
                signal.set_wakeup_fd(other)

    def handles(self, number: int) -> bool:
        return number in self._handlers and signal.getsignal(number) is self._handlers[number]

    def reinstall(self) -> None:
        """Run in addition to any handler that the user has set since ``install``. Ctrl-C stays theirs."""
        for number, replaced in list(self._handlers.items()):
            if number != signal.SIGINT and not self.handles(number):
                self._add(number, replaced.on_signal)
                replaced.on_signal = None

    def restore(self) -> None:
        if not is_main_thread():
            return
        if self._wakeup is not None and (other := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(other)
        for number, handler in self._handlers.items():
            if self.handles(number):
                signal.signal(number, signal.SIG_DFL if handler.earlier is None else handler.earlier)
            handler.on_signal = None
        self._handlers, self._wakeup, self.is_kept_for_exit = {}, None, False

    def ignore_at_exit(self) -> None:
        """Python drops its handlers before the process has ended, and a late signal would set the status."""
        for number in self._handlers.keys() - {signal.SIGINT}:
            if self.is_kept_for_exit and self.handles(number):
                signal.signal(number, signal.SIG_IGN)

    def block_for_fork(self) -> None:
        """Until a child has dropped our handlers, a signal to it would be lost, and count as the rank's."""
        if self._handlers:
            self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            signal.pthread_sigmask(signal.SIG_BLOCK, list(self._handlers))

    def unblock_after_fork(self) -> None:
        if (mask := vars(self._forking).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _add(self, number: int, on_signal: Callable[[int], None] | None) -> None:
        self._handlers[number] = _Handler(on_signal, signal.getsignal(number))
        signal.signal(number, self._handlers[number])


@dataclass
class WorkerShield:
    """How this rank's loader workers treat the stop signals. ``run/workers.py`` applies it."""

    signals: frozenset[int] = frozenset()
    loop_signals: frozenset[int] = frozenset()
    """Those of a hand-written loop, whose first workers start before its run does."""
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
