"""What a monitor says for a rank that can't speak: one that holds the GIL, is stopped, or has died."""

import os
import re
import signal

from lightning_distinit.compat.library_frames import GRADIENTS
from lightning_distinit.monitor import snapshot, stacks
from lightning_distinit.monitor.memory import MemoryWatch
from lightning_distinit.monitor.messages import Snapshot

_FATAL_ERROR = re.compile(r"Fatal Python error: (.*)")


def snapshot_from_dump(inspection: int, state: str, dump: str) -> Snapshot:
    """``dump`` is faulthandler's text, and may be empty."""
    stack = stacks.from_text(stacks.thread_in_dump(dump, is_main=True))[::-1]
    operation = stacks.collective_of(stack) if state == snapshot.ABORTED else ""
    return Snapshot(inspection, state, operation, stacks.site_of(stack), stacks.to_text(stack))


def aborted_in_collective(crash_report: str) -> Snapshot | None:
    """The last word of a rank that a thread of the backend has aborted, while it was in a collective."""
    crash = _FATAL_ERROR.search(crash_report)
    if crash is None or crash[1] != "Aborted" or "Current thread" in crash_report:
        return None
    found = snapshot_from_dump(0, snapshot.ABORTED, crash_report)
    return found if found.operation or found.site.call == GRADIENTS else None


def crash_summary(crash_report: str) -> str:
    """The error and one thread's stack."""
    crash = _FATAL_ERROR.search(crash_report)
    return f"{crash[0]}\n\n{stacks.thread_in_dump(crash_report, is_main=False).strip()}\n" if crash else ""


def manner_of_death(
    status: int | None, crash_report: str, was_told_to_stop: bool, memory: MemoryWatch
) -> str:
    """``status`` is that of ``wait``, if the kernel has told it."""
    if status is None and (crash := _FATAL_ERROR.search(crash_report)):
        return f"crashed: {crash[1]}"
    if status in (None, signal.SIGKILL) and memory.has_run_out():
        return f"was killed by SIGKILL for lack of memory: {memory.describe()}"
    if status in (None, signal.SIGKILL) and was_told_to_stop:
        return "was killed (SIGKILL) after the job was told to stop"
    if status is None:
        return f"died without a word, of SIGKILL or another fatal signal; {memory.describe()}"
    if not os.WIFSIGNALED(status):
        return f"exited with status {os.WEXITSTATUS(status)}"
    if (number := os.WTERMSIG(status)) == signal.SIGKILL:
        return f"was killed by SIGKILL; {memory.describe()}"
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"was killed by {name} ({signal.strsignal(number)})"


def kind_of_death(status: int | None, was_told_to_stop: bool, memory: MemoryWatch) -> str:
    if status in (None, signal.SIGKILL) and memory.has_run_out():
        return "memory"
    if was_told_to_stop or status in (signal.SIGTERM, signal.SIGINT):
        return "interrupt"
    return "exit" if status is not None and os.WIFEXITED(status) else "killed"
