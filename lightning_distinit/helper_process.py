"""Starts a helper process that signals to the job don't reach."""

import signal
import subprocess
from collections.abc import Collection, Sequence


def start_helper(
    command: Sequence[str], descriptors: Collection[int], data: bytes = b"", *, has_stderr: bool = False
) -> int:
    """Waits for the command, which must fork and leave the work to its child. Returns its status."""
    # Schedulers signal every process of a job. A helper starts with all signals blocked, and keeps them so.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return subprocess.run(
            command,
            input=data,
            stdout=subprocess.DEVNULL,
            stderr=None if has_stderr else subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        ).returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
