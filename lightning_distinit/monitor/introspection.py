"""What an exception, or the main thread's stack, says about this rank."""

import multiprocessing
import opcode
import re
import sys
import time
import traceback
from contextlib import suppress
from types import FrameType

import torch.distributed as dist

from lightning_distinit.compat import interpreter
from lightning_distinit.errors import shorten

#: gloo's errors are plain RuntimeErrors, which begin with the place in gloo's source that has thrown them.
_GLOO_SOURCE = re.compile(r"\bgloo/[\w/]+\.(cc|h):\d+")
_WAITING_IN = ("torch.distributed", "torch.autograd", "torch.nn.parallel")
_IDLE_SHARE_OF_CPU = 0.02
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "pydevd", "_pydevd_bundle")


def is_broken_collective(error: BaseException | None) -> bool:
    """Whether this error, or one that has led to it, was thrown by a backend or a store."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, dist.DistError) or (type(error) is RuntimeError and _is_from_gloo(error)):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _is_from_gloo(error: BaseException) -> bool:
    """Not if Python code has raised it, whatever it quotes."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    is_raised = (
        trace is None or trace.tb_frame.f_code.co_code[trace.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    )
    return not is_raised and _GLOO_SOURCE.search(str(error)) is not None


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
        self._looked_at = self._cpu_time = self._waited = self._idle = 0.0

    def look(self) -> tuple[float, str, float]:
        """The fields ``waited``, ``call`` and ``idle`` of a heartbeat. Call it several times a second."""
        frame = interpreter.main_thread_frame()
        module = str(frame.f_globals.get("__name__")) if frame else ""
        if not module.startswith(_WAITING_IN) or module.startswith("torch.distributed.checkpoint"):
            frame = None
        now, cpu_time = time.monotonic(), time.process_time() - time.thread_time()
        seconds = min(now - self._looked_at, 1.0)  # Time in which the process was suspended doesn't count.
        if frame is None or frame is not self._frame:  # We hold the last, so no later call has that frame.
            self._waited = self._idle = 0.0
        else:
            self._waited += seconds
            self._idle = (
                self._idle + seconds if cpu_time - self._cpu_time < _IDLE_SHARE_OF_CPU * seconds else 0.0
            )
        self._frame, self._looked_at, self._cpu_time = frame, now, cpu_time
        return self._waited, frame.f_code.co_name if frame else "", self._idle


def collective_frame() -> FrameType | None:
    """The main thread's innermost frame, if that is a call of torch.distributed's."""
    frame = interpreter.main_thread_frame()
    return frame if frame and frame.f_globals.get("__name__") == dist.distributed_c10d.__name__ else None


def is_in_collective() -> bool:
    return collective_frame() is not None


def is_in_backward() -> bool:
    frame = interpreter.main_thread_frame()
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.autograd")


def is_group_asynchronous() -> bool:
    """Whether the default group is NCCL's. A rank then waits for a collective in some later call."""
    with suppress(ValueError, RuntimeError, AttributeError):
        return bool(dist.is_initialized() and dist.get_backend() == "nccl")
    return False


def is_interactive() -> bool:
    """Whether this process is a notebook's kernel or a prompt, and not a rank that one has forked."""
    return (bool(sys.flags.inspect) or hasattr(sys, "ps1")) and multiprocessing.parent_process() is None
