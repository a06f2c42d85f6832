"""A rank's CPU mask, which can be widened to its allowed CPUs for a while."""

import os
import threading
from collections.abc import Iterable

from lightning_distinit.placement.cpus import cpus_of, current_cpus, swap_masks
from lightning_distinit.placement.load import Descendants


class RankMask:
    """The mask that the calling thread has now. It is wide for as long as there is any reason for that."""

    def __init__(self, allowed: frozenset[int]) -> None:
        self.cpus, self.allowed = current_cpus(), allowed
        self.for_workers = self.cpus
        self.is_exclusive = False
        """If not, a child with the same mask may be another rank, so children stay where they are."""
        self.reasons: set[object] = set()
        self.widenings = 0
        self.lock = threading.RLock()
        """Held while threads are moved, so that nobody takes that for the user's doing."""
        self._thread = threading.get_native_id()
        self.is_dropped = False
        self._descendants = Descendants()
        self._widened: dict[int, frozenset[int]] = {}
        """The descendants that we have moved, and from where."""

    def is_in_force(self, thread: int = 0) -> bool:
        """Whether a thread, by default the caller, is where we put it."""
        with self.lock:
            return not self.is_dropped and cpus_of(thread) == (self.allowed if self.reasons else self.cpus)

    @property
    def is_ours(self) -> bool:
        """Whether the thread that was bound is still where we put it."""
        return self.is_in_force(self._thread)

    def descendants(self) -> list[int]:
        with self.lock:
            return self._descendants.find()

    def widen(self, reason: object) -> None:
        """Move the rank and its workers. A second call also moves the workers that have started since."""
        with self.lock:
            if not self.is_ours:
                return
            self.reasons.add(reason)
            self.widenings += 1
            swap_masks(os.getpid(), self.cpus, self.allowed)
            for pid in self.descendants() if self.is_exclusive else ():
                if (cpus := cpus_of(pid)) in {self.cpus, self.for_workers} - {self.allowed}:
                    self._widened[pid] = cpus
                    swap_masks(pid, cpus, self.allowed)

    def narrow(self, reasons: Iterable[object]) -> None:
        """Take back some reasons. If that leaves none, move back what was moved."""
        with self.lock:
            left = self.reasons.difference(reasons)
            if self.reasons and not left:
                if self.is_ours:
                    swap_masks(os.getpid(), self.allowed, self.cpus)
                for pid in self._widened.keys() & self.descendants():
                    swap_masks(pid, self.allowed, self._widened[pid])
                self._widened.clear()
            self.reasons = left

    def drop(self) -> None:
        """From now on, this object moves nothing."""
        with self.lock:
            self.narrow(self.reasons)
            self.is_dropped = True

    def after_fork(self) -> None:
        self.lock, self._thread, self._widened = threading.RLock(), threading.get_native_id(), {}
