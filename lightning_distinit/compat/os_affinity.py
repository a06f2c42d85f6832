"""Changes what ``os.sched_getaffinity`` says about this process.

Scripts take their number of loader workers from it, and split their data by that number. So the answer must
not depend on the load, which differs between ranks and between runs.
"""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack

from lightning_distinit.compat.patching import patch


def correct_answers(undo: ExitStack, answer: Callable[[int], frozenset[int]]) -> None:
    """``answer`` gets 0 or this process's id. ``inspect.unwrap`` still finds the real function."""
    stock = os.sched_getaffinity

    @functools.wraps(stock)
    def sched_getaffinity(pid: int, /) -> set[int]:
        return set(answer(pid)) if pid in (0, os.getpid()) else stock(pid)

    patch(undo, os, "sched_getaffinity", sched_getaffinity)
