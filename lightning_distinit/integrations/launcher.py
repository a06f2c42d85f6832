"""What surrounds a call of Lightning's launcher, which may start the other ranks."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
def relaying_sigterm(launcher: Any) -> Iterator[None]:
    """For a process that only waits for the ranks that it started: their stop is its stop."""
    is_main = is_main_thread()
    earlier, pid = signal.getsignal(signal.SIGTERM), os.getpid()

    def relay(number: int, frame: Any) -> None:
        if callable(earlier):
            earlier(number, frame)
        if os.getpid() == pid:  # Forked ranks inherit this handler.
            if not any(process.is_alive() for process in launcher.procs):
                raise SystemExit(STOPPED_STATUS)
            launcher.kill(number)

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
