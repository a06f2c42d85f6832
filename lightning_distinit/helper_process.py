"""Starts a helper process that signals to the job don't reach."""

import signal
import subprocess
from collections.abc import Collection, Sequence


def start_helper(
    command: Sequence[str], descriptors: Collection[int], data: bytes = b"", *, has_stderr: bool = False
) -> str | None:
    """Waits for the command, which must fork and leave the work to its child. Returns why it failed, if so.

    The command may give that reason on standard output, which the child must close.
    """
    # Schedulers signal every process of a job. A helper starts with all signals blocked, and keeps them so.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        done = subprocess.run(
            command,
            input=data,
            stdout=subprocess.PIPE,
            stderr=None if has_stderr else subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        return done.stdout.decode(errors="replace").strip() or f"it ended with status {done.returncode}"
    return None
