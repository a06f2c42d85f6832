"""Keeps a DataLoader's workers alive through a signal that goes to every process of the job.

torch lets a worker die of a SIGTERM that isn't from its parent, and the rank then fails before it can save.
So workers start with the stop signals blocked, and ignore them while the rank is in a run. Outside a run,
SIGTERM ends them as usual, which multiprocessing relies on at exit.
"""

import copy
import multiprocessing
import os
import signal
from contextlib import ExitStack
from multiprocessing.context import ForkProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from lightning_distinit import session
from lightning_distinit.compat import dataloader

_SECONDS_IN_A_HURRY = 0.2


def shield_workers(undo: ExitStack, loader: DataLoader[Any]) -> None:
    """Give the loader a ``multiprocessing_context`` that starts such workers, with the same start method."""
    context, shield = loader.multiprocessing_context, session.current().workers
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    if method not in _PROCESSES:  # A fork server is the user's too, and would pass the mask on to all.
        return
    if shield.shared_flag is None:
        shield.shared_flag = multiprocessing.RawValue("b", True)
    shielded: Any = copy.copy(context or multiprocessing.get_context(method))
    shielded.Process = _PROCESSES[method]
    loader.multiprocessing_context = shielded
    undo.callback(setattr, loader, "multiprocessing_context", context)


class _Shielded(BaseProcess):
    """A worker process that handles the stop signals itself."""

    def start(self) -> None:
        self.shield = session.current().workers
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.shield.signals)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self) -> None:
        with ExitStack() as undo:
            dataloader.after_worker_signal_handlers(undo, self._take_signals)
            super().run()

    def _take_signals(self) -> None:
        for number in self.shield.signals:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.shield.signals)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM and not self.shield.shared_flag.value:
            os._exit(0)

    def join(self, timeout: float | None = None) -> None:
        super().join(min(timeout, _SECONDS_IN_A_HURRY) if timeout and self.shield.is_hurried else timeout)

    def terminate(self) -> None:
        self.kill()  # This is torch's last resort for a stuck worker.


class _Forked(_Shielded, ForkProcess):
    """A shielded worker that is forked."""


class _Spawned(_Shielded, SpawnProcess):
    """A shielded worker that is spawned."""


_PROCESSES = {"fork": _Forked, "spawn": _Spawned}
