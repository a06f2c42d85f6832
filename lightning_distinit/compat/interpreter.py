"""Python itself: the main thread's stack, uncaught exceptions, and the making of log records."""

import atexit
import logging
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any

from lightning_distinit.compat.patching import patch

#: Takes the exception, and a function that prints it as Python would have.
UncaughtHandler = Callable[[BaseException, Callable[[], None]], None]


def main_thread_frame() -> FrameType | None:
    """The innermost frame of the main thread, for another thread to look at."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


def is_main_thread_handling_exception() -> bool:
    """Whether it is inside an ``except`` block, or a ``finally`` block that an exception has led to."""
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return handled not in (None, (None, None, None))  # Python 3.12 gives the exception, not a tuple.


def when_script_ends(action: Callable[[], None]) -> None:
    """Call ``action`` in the main thread, perhaps twice, before Python waits for threads and child processes.

    ``atexit`` comes after the first wait, and never in a process of multiprocessing's. This has no undo.
    """
    getattr(threading, "_register_atexit", atexit.register)(action)
    multiprocessing.util.Finalize(None, action, exitpriority=100)


def on_uncaught_exception(undo: ExitStack, handler: UncaughtHandler) -> None:
    """Become the outermost ``sys.excepthook``, which is the only place where Python shows such an error."""
    if getattr(earlier := sys.excepthook, "handler", None) == handler:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Libraries also call the hook to show an exception that they have caught. Only Python itself sets
        # last_value first.
        if getattr(sys, "last_value", None) is error:
            handler(error, lambda: earlier(kind, error, trace))
        else:
            earlier(kind, error, trace)

    hook.handler = handler  # type: ignore[attr-defined]
    patch(undo, sys, "excepthook", hook)


def on_log_record(undo: ExitStack, observe: Callable[[logging.LogRecord], None]) -> None:
    """See each record before any filter does. No other hook reaches loggers that are made later."""
    earlier = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = earlier(*args, **kwargs)
        observe(record)
        return record

    def restore() -> None:
        if logging.getLogRecordFactory() is make_record:
            logging.setLogRecordFactory(earlier)

    logging.setLogRecordFactory(make_record)
    undo.callback(restore)


def mark_as_seen(frame: FrameType) -> bool:
    """Return whether this is the first time. The mark only hides the frame's lines from a tracer.

    Holding on to the frame instead would keep its callers' tensors alive after they have returned.
    """
    is_new, frame.f_trace_lines = frame.f_trace_lines, False
    return is_new
