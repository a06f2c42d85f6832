"""What an exception, or the main thread's stack, says about this rank."""

import re
import sys
import time
import traceback
from contextlib import suppress
from types import FrameType

import torch.distributed as dist

from lightning_distinit.compat import interpreter
from lightning_distinit.errors import LaunchError, shorten

_BROKEN_LINK = re.compile(
    r"\bgloo\b|Connection (closed|reset) by peer|NCCL error|Lost the connection to rank"
)
_WAITING_IN = ("torch.distributed", "torch.autograd", "torch.nn.parallel")
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "pydevd", "_pydevd_bundle")


def is_broken_collective(error: BaseException) -> bool:
    """Whether another rank's end may have caused this error."""
    if isinstance(error, RuntimeError | LaunchError) and _BROKEN_LINK.search(str(error)):
        return True
    return isinstance(error, dist.DistError)


def describe(error: BaseException) -> str:
    """The type and text, on one line."""
    text = " ".join("".join(traceback.format_exception_only(error)).split())
    return shorten(text.removeprefix(f"{type(error).__module__}."), 500)


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))[-8000:]


def is_in_debugger() -> bool:
    """Whether a person may be holding up the main thread."""
    if "pydevd" in sys.modules:  # It stops every thread, so that we couldn't ask then.
        return True
    frame = interpreter.main_thread_frame()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _DEBUGGERS:
            return True
        frame = frame.f_back
    return False


class WaitTimer:
    """Times the main thread's present call of a collective, or of a backward pass, which may hold one."""

    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._since = 0.0

    def seconds(self) -> float:
        frame = interpreter.main_thread_frame()
        if frame and not str(frame.f_globals.get("__name__")).startswith(_WAITING_IN):
            frame = None
        if frame is None or frame is not self._frame:  # We hold the last, so no later call has that frame.
            self._frame, self._since = frame, time.monotonic()
            return 0.0
        return time.monotonic() - self._since


def is_group_asynchronous() -> bool:
    """Whether the default group is NCCL's. A rank then waits for a collective in some later call."""
    with suppress(ValueError, RuntimeError, AttributeError):
        return bool(dist.is_initialized() and dist.get_backend() == "nccl")
    return False


def is_interactive() -> bool:
    return bool(sys.flags.inspect) or hasattr(sys, "ps1")
