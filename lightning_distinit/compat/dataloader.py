"""torch's DataLoader workers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import _utils

from lightning_distinit.compat.patching import patch


def after_worker_signal_handlers(undo: ExitStack, action: Callable[[], None]) -> None:
    """In a worker that is starting, call ``action`` as soon as torch has set its own signal handlers.

    ``worker_init_fn`` comes too late: a signal before it would kill the worker.
    """
    handling: Any = getattr(_utils, "signal_handling", None)
    original = getattr(handling, "_set_worker_signal_handlers", None)
    if original is None:
        action()
        return

    def set_both() -> None:
        original()
        action()

    patch(undo, handling, "_set_worker_signal_handlers", set_both)
