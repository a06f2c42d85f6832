"""A thread that follows the load on a bound rank's CPUs.

A pinned rank can't move away from a neighbour, which is any process that isn't its own. So it gets all its
allowed CPUs while a neighbour makes it wait. The same measurement decides the policy of gloo's socket thread.
"""

import math
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

from lightning_distinit.compat import os_affinity
from lightning_distinit.placement.gloo import GlooScheduling
from lightning_distinit.placement.load import Load, read_counters
from lightning_distinit.placement.mask import RankMask

#: Parts of one CPU's time: what others may take before the CPUs count as shared, and what a rank may wait.
_MOST_FOR_OTHERS, _MOST_WAITING = 0.25, 0.05
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
#: Seconds for which a rank stays wide before it tries its own CPUs again.
_SHORTEST_STAY, _LONGEST_STAY = 4.0, 64.0
#: On a crowded node, telling workers from neighbours takes a while. It may take this share of a CPU.
_SHARE_FOR_SCANS = 0.001
#: Seconds over which that share may be saved up, so that one scan in vain doesn't hold up the next.
_LONGEST_SAVING = 60.0


def waits_for_neighbour(load: Load) -> bool:
    return load.others - load.children >= _MOST_FOR_OTHERS and load.waiting >= _MOST_WAITING


class LoadWatcher:
    """Its thread ends when the mask is dropped."""

    def __init__(self, mask: RankMask, gloo: GlooScheduling) -> None:
        self.may_widen = False
        """Only for ranks with cores of their own. Others would take each other for neighbours."""
        self._mask, self._gloo = mask, gloo
        self._is_shared = False
        self._thread: threading.Thread | None = None

    def update(self) -> None:
        """Call when a group has been made, because it may have brought a socket thread."""
        if not (self.may_widen or len(self._mask.cpus) == 1):
            return
        self._set_gloos_policy()
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="distinit-load", daemon=True)
            with suppress(RuntimeError):  # The process may start no more threads.
                self._thread.start()

    def _run(self) -> None:
        pause, stay, next_scan = _SHORTEST_PAUSE, _SHORTEST_STAY, -math.inf
        while not self._mask.is_dropped:
            was_shared, began = self._is_shared, time.thread_time()
            scans = self.may_widen and was_shared and time.monotonic() >= next_scan
            load = self._measure(pause, scans)
            self._is_shared = load.others >= _MOST_FOR_OTHERS
            if self.may_widen and waits_for_neighbour(load):
                self._stay_wide(stay)
                pause, stay = _SHORTEST_PAUSE, min(2 * stay, _LONGEST_STAY)
                continue
            if scans:
                next_scan = max(next_scan, time.monotonic() - _LONGEST_SAVING)
                next_scan += (time.thread_time() - began) / _SHARE_FOR_SCANS
            if pause == _LONGEST_PAUSE:
                stay = _SHORTEST_STAY
            self._set_gloos_policy()
            pause = min(2 * pause, _LONGEST_PAUSE) if self._is_shared == was_shared else _SHORTEST_PAUSE

    def _measure(self, seconds: float, scans: bool) -> Load:
        """The counters don't say on which CPU a process ran, so only a rank on its own CPUs is measured."""
        mask = self._mask
        widenings, was_wide, descendants = mask.widenings, mask.is_wide, mask.descendants if scans else None
        start = read_counters(mask.cpus, descendants)
        time.sleep(seconds)
        if was_wide or mask.widenings != widenings or not mask.is_ours:
            return Load()
        return read_counters(mask.cpus, descendants).since(start)

    def _stay_wide(self, seconds: float) -> None:
        """Until a multiple of ``seconds`` on the machine's clock, so that its ranks go back together.

        Otherwise a rank that has gone back could take one that is still wide for a neighbour.
        """
        mask, end = self._mask, (time.monotonic() // seconds + 2) * seconds
        with ExitStack() as undo:
            os_affinity.correct_answers(undo, partial(mask.seen_without, self))
            undo.callback(mask.narrow, self)
            while self.may_widen and not mask.is_dropped and (left := end - time.monotonic()) > 0:
                mask.widen(self, mask.allowed)
                self._set_gloos_policy()
                time.sleep(min(left, _LONGEST_PAUSE))
            # Whoever has moved the rank may restore the wide mask.
            while not (mask.is_ours or mask.is_dropped):
                time.sleep(_LONGEST_PAUSE)

    def _set_gloos_policy(self) -> None:
        mask = self._mask
        with mask.lock:
            if not mask.is_dropped:
                self._gloo.set_policy(is_batch=len(mask.cpus) == 1 and mask.is_ours and not self._is_shared)
