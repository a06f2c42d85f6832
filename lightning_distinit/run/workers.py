"""Keeps a DataLoader's workers alive through a signal that goes to every process of the job.

torch lets a worker die of a SIGTERM that isn't from its parent, and the rank then fails before it can save.
So workers start with the stop signals blocked, and ignore them while the rank is in a run. Outside a run,
SIGTERM ends them as usual, which multiprocessing relies on at exit.

Nobody knows whether a hand-written loop will report its steps until it reports the first. Workers that start
before that stay as torch has made them, until their rank sends them ``_BEGIN_SHIELD``.
"""

import copy
import multiprocessing
import os
import signal
import weakref
from contextlib import ExitStack, suppress
from multiprocessing.context import ForkProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from lightning_distinit import session
from lightning_distinit.compat import dataloader, loader_iterators

_SECONDS_IN_A_HURRY = 0.2
#: A signal that a process ignores unless it has a handler.
_BEGIN_SHIELD = getattr(signal, "SIGURG", 0)


def shield_workers(undo: ExitStack, loader: DataLoader[Any]) -> None:
    """Give the loader a ``multiprocessing_context`` that starts such workers, with the same start method."""
    context, shield = loader.multiprocessing_context, session.current().workers
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    if method not in _PROCESSES:  # A fork server is the user's too, and would pass the mask on to all.
        return
    if context and context.Process not in (ForkProcess, SpawnProcess, multiprocessing.Process):
        return  # It is shielded already, or the user needs workers of that class.
    if shield.shared_flag is None:
        shield.shared_flag = multiprocessing.RawValue("b", True)
    shielded: Any = copy.copy(context or multiprocessing.get_context(method))
    shielded.Process = _PROCESSES[method]
    loader.multiprocessing_context = shielded
    reference = weakref.ref(loader)  # A fit may make a new loader, with a new data set, in every epoch.

    @undo.callback
    def put_back() -> None:
        if (alive := reference()) is not None:
            alive.multiprocessing_context = context


def prepare_for_loop(own: session.Session, signals: frozenset[int]) -> None:
    """From now on, every loader's workers can be shielded from these signals."""
    own.workers.loop_signals = signals
    if own.is_first("shield every loader"):
        loader_iterators.around_start_of_workers(own.undo, shield_workers)


def shield_early_workers() -> None:
    """A hand-written loop has reported its first step."""
    for child in multiprocessing.active_children():
        if isinstance(child, _Shielded) and child.is_early and child.pid:
            with suppress(ProcessLookupError):
                os.kill(child.pid, _BEGIN_SHIELD)


class _Shielded(BaseProcess):
    """A worker process that handles the stop signals itself."""

    def start(self) -> None:
        self.shield = session.current().workers
        self.is_early = not any(run.config.has_steps for run in session.current().runs)
        blocked = [_BEGIN_SHIELD] if self.is_early else self.shield.signals
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self) -> None:
        with ExitStack() as undo:
            dataloader.after_worker_signal_handlers(
                undo, self._wait_for_loop if self.is_early else self._take_signals
            )
            super().run()

    def _wait_for_loop(self) -> None:
        self.shield.signals = self.shield.loop_signals
        signal.signal(_BEGIN_SHIELD, lambda number, frame: self._take_signals())
        signal.siginterrupt(_BEGIN_SHIELD, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_BEGIN_SHIELD])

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
