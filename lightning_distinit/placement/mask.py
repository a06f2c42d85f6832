"""A rank's CPU mask, which can be widened for a while."""

import os
import threading

from lightning_distinit.placement.cpus import cpus_of, current_cpus, swap_masks
from lightning_distinit.placement.load import Descendants


class RankMask:
    """Starts as the calling thread's mask. It is wide for as long as there is any reason for that.

    The rank's threads and descendants move together. One with a mask of somebody else's choosing stays.
    """

    def __init__(self, allowed: frozenset[int]) -> None:
        self.cpus = self.for_workers = self.applied = current_cpus()
        self.allowed = allowed
        self.descendants = Descendants()
        self.is_dropped = False
        self.widenings = 0
        self.lock = threading.RLock()
        """Held while threads are moved, so that nobody takes that for the user's doing."""
        self._thread = threading.get_native_id()
        self._wider: dict[object, frozenset[int]] = {}
        """For each reason, the CPUs that it adds."""
        self._unbound: set[int] = set()
        """The descendants that were not on our CPUs when the mask became wide."""

    def is_in_force(self, thread: int = 0) -> bool:
        """Whether a thread, by default the caller, is where we put it."""
        with self.lock:
            return not self.is_dropped and cpus_of(thread) in (self.cpus, self.applied)

    @property
    def is_ours(self) -> bool:
        """Whether the thread that was bound is where we put it."""
        return self.is_in_force(self._thread)

    @property
    def is_wide(self) -> bool:
        return bool(self._wider)

    def without(self, reason: object) -> frozenset[int]:
        return self.cpus.union(*(cpus for one, cpus in self._wider.copy().items() if one is not reason))

    def seen_without(self, reason: object, thread: int) -> frozenset[int]:
        """The CPUs that a thread would have if the mask weren't wide for this reason."""
        with self.lock:
            cpus = cpus_of(thread)
            return self.without(reason) if cpus == self.applied else cpus

    def widen(self, reason: object, cpus: frozenset[int]) -> None:
        """A second call also moves the threads and workers that have gone to their usual CPUs since."""
        with self.lock:
            if not self.is_ours:
                return
            if not self.is_wide:
                ours = (self.cpus, self.for_workers)
                self._unbound = {pid for pid in self.descendants.find() if cpus_of(pid) not in ours}
            self._wider[reason] = cpus
            self.widenings += 1
            self._move()

    def narrow(self, reason: object) -> None:
        with self.lock:
            if self._wider.pop(reason, None):
                self._move()

    def drop(self) -> None:
        """From now on, this object moves nothing."""
        with self.lock:
            for reason in list(self._wider):
                self.narrow(reason)
            self.is_dropped = True

    def after_fork(self) -> None:
        self.lock, self._thread = threading.RLock(), threading.get_native_id()

    def _move(self) -> None:
        ours, self.applied = {self.cpus, self.applied}, self.without(None)
        swap_masks(os.getpid(), ours, self.applied)
        for pid in set(self.descendants.find()) - self._unbound:
            swap_masks(pid, {*ours, self.for_workers}, self.applied | self.for_workers)
