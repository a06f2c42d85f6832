"""Polling with a timeout. Unlike a blocking store call, it can be interrupted and say what it awaits."""

import logging
import time
from collections.abc import Callable, Iterator

from lightning_distinit.errors import LaunchError

_log = logging.getLogger("lightning_distinit")
_NOTICE_AFTER = 60.0
#: For all ranks together. One thread serves the store, and when it is saturated, it hardly accepts new ranks.
_MOST_POLLS_PER_SECOND = 10_000


def poll(
    timeout: float, waiting_for: Callable[[], str], *, announce: bool = False, pollers: int = 1
) -> Iterator[float]:
    """Yield the seconds waited so far, ever less often, and raise ``LaunchError`` after ``timeout``.

    ``pollers`` is the number of ranks that poll the same store.
    """
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        if waited >= timeout:
            raise LaunchError(f"Gave up after {timeout:g} s (the timeout) of waiting for {waiting_for()}")
        if announce and waited >= _NOTICE_AFTER:
            announce = False
            _log.warning("Still waiting, for up to %g s, for %s", timeout, waiting_for())
        time.sleep(max(pause_for(pollers), min(0.5, 0.002 + waited / 100)))


def pause_for(pollers: int) -> float:
    return pollers / _MOST_POLLS_PER_SECOND
