"""Holds back submitit's signal handler, which requeues the job and exits wherever the signal finds rank 0.

submitit has no public way to put that off. Its handler is a method of ``SignalHandler``, which it installs
before it calls the user's function.
"""

import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any


class HeldHandler:
    """Stands in for submitit's handler. It passes the signal straight on, unless ``must_wait()``."""

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.number, self._handler = number, handler
        self.must_wait: Callable[[], bool] = lambda: False
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.must_wait():
            self.is_pending = True
        else:
            self._handler(number, frame)

    def requeue(self) -> None:
        """Let submitit requeue the job, but not exit. It raises if it refuses, as after too many timeouts."""
        try:
            self._handler(self.number, None)
        except SystemExit:
            return
        except subprocess.CalledProcessError as error:
            if error.returncode > 0:  # Otherwise Slurm has ended scontrol, along with the requeued job.
                raise


def signal_number() -> int | None:
    """The signal on which submitit requeues the job, or ``None`` outside a submitit job."""
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        name = f"{getattr(handler, '__module__', '')}.{getattr(handler, '__name__', '')}"
        if (
            isinstance(handler, HeldHandler)
            or name == "submitit.core.job_environment.checkpoint_and_try_requeue"
        ):
            return number
    return None


def hold(undo: ExitStack) -> HeldHandler | None:
    """``None`` outside a submitit job. Only the main thread can call this."""
    if (number := signal_number()) is None:
        return None
    handler: Any = signal.getsignal(number)
    if isinstance(handler, HeldHandler):
        return handler
    held = HeldHandler(number, handler)
    signal.signal(number, held)
    undo.callback(_put_back, held, handler)
    return held


def _put_back(held: HeldHandler, handler: Any) -> None:
    number = held.number
    if signal.getsignal(number) is held:
        signal.signal(number, handler)
