"""``os.wait`` in a rank that is process 1, as in a container without an init process."""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_distinit.compat.patching import patch


def hide_helpers_from_wait(undo: ExitStack, has_only_helpers: Callable[[], bool]) -> None:
    """Process 1 adopts our helper processes, and a loop that waits for all children would never end."""

    def hiding(wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def wait_for_any_but_helpers(*arguments: int) -> Any:
            if arguments[:1] in ((), (-1,)) and has_only_helpers():
                raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
            return wait(*arguments)

        return wait_for_any_but_helpers

    for name in ("wait", "waitpid"):
        patch(undo, os, name, hiding(getattr(os, name)))
