"""What surrounds a call of Lightning's launcher, which may start the other ranks."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torch.multiprocessing import ProcessExitedException

from lightning_distinit.monitor.messages import STOPPED_STATUS
from lightning_distinit.signals import is_main_thread

_T = TypeVar("_T")


class InPlaceLauncher:
    """A launcher that starts nothing, for where Lightning has none, or none that a notebook may use."""

    is_interactive_compatible = True

    def launch(self, function: Callable[..., _T], *args: Any, trainer: object = None, **kwargs: Any) -> _T:
        return function(*args, **kwargs)

    def kill(self, signum: int) -> None:
        """There is no child to signal."""


@contextmanager
def relaying_sigterm() -> Iterator[None]:
    """For a process that only waits for the ranks that it started: their stop is its stop."""
    is_main = is_main_thread()
    earlier, pid = signal.getsignal(signal.SIGTERM), os.getpid()
    others = set(multiprocessing.active_children())  # Fabric's launcher doesn't keep its processes.

    def relay(number: int, frame: Any) -> None:
        if callable(earlier):
            earlier(number, frame)
        if os.getpid() == pid:  # Forked ranks inherit this handler.
            ranks = [child.pid for child in multiprocessing.active_children() if child not in others]
            if not ranks:
                raise SystemExit(STOPPED_STATUS)
            for rank in filter(None, ranks):
                with suppress(ProcessLookupError):
                    os.kill(rank, number)

    if is_main:
        signal.signal(signal.SIGTERM, relay)
    try:
        yield
    except ProcessExitedException as error:
        if error.exit_code in (STOPPED_STATUS, -signal.SIGTERM):
            raise SystemExit(STOPPED_STATUS) from None
        raise
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)
