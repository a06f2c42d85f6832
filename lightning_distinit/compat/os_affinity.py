"""Changes what ``os.sched_getaffinity`` says about this process.

Scripts take their number of loader workers from it, and split their data by that number. So the answer must
not depend on the load, which differs between ranks and between runs.
"""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack

from lightning_distinit.compat.patching import patch


def correct_answers(undo: ExitStack, correct: Callable[[frozenset[int]], frozenset[int]]) -> None:
    """``inspect.unwrap`` still finds the real function."""
    stock = os.sched_getaffinity

    @functools.wraps(stock)
    def sched_getaffinity(pid: int, /) -> set[int]:
        cpus = stock(pid)
        return set(correct(frozenset(cpus))) if pid in (0, os.getpid()) else cpus

    patch(undo, os, "sched_getaffinity", sched_getaffinity)
