"""This rank's side of the agreement on where to stop. It costs a step well under a microsecond."""

import socket
import threading
from collections.abc import Callable

from lightning_distinit.monitor.messages import Message, Position, StopAt, StopReached, StopRequested


class StopAgreement:
    """Counts the points at which the rank could stop, and tells it when it has come to the agreed one."""

    def __init__(self, rank: int, send: Callable[[Message], object] | None) -> None:
        """``send`` reaches the coordinator. Without one, the rank stops at its next point when asked to."""
        self._rank, self._send = rank, send
        # Run, boundary and batch, and the batches before the next boundary. One value, for the other thread.
        self._at = (0, 0, 0, 0)
        self._decided = threading.Event()
        self.has_stopped = False
        self.is_pending = False
        self.decision: StopAt | None = None

    def begin_run(self) -> int:
        """Returns the run's number."""
        self._at, self.has_stopped = (self._at[0] + 1, 0, 0, 0), False
        return self._at[0]

    def request(self, reason: str) -> None:
        if self.has_stopped:
            return
        if self._send:
            self._send(StopRequested(reason))
        elif not self.is_pending:  # This may be a signal handler, which must not re-enter the event's lock.
            self.decide(StopAt((), self._rank, socket.gethostname(), reason))

    def pass_boundary(self, batches: int = 0) -> StopAt | None:
        """At a point that every rank passes. ``batches`` of an evaluation follow it, on this rank."""
        self._at = (self._at[0], self._at[1] + 1, 0, batches)
        return self._check() if self.is_pending else None

    def pass_batch(self) -> StopAt | None:
        run, boundary, batch, batches = self._at
        self._at = (run, boundary, batch + 1, batches)
        return self._check() if self.is_pending and batches else None

    def report_position(self) -> Position:
        """From another thread. The main thread then waits at its next point until there is a decision."""
        # In this order, a point that the main thread passes unchecked is one that we report.
        self._decided.clear()
        self.decision, self.is_pending = None, True
        *point, batches = self._at
        return Position(tuple(point), batches)

    def decide(self, decision: StopAt | None) -> None:
        self.decision, self.is_pending = decision, decision is not None
        self._decided.set()

    def go_on_alone(self) -> None:
        """The coordinator has gone, so a decision that has not come never will."""
        self._send = None
        if not self._decided.is_set():
            self.decide(None)

    def _check(self) -> StopAt | None:
        self._decided.wait()
        decision = self.decision
        if decision is None or self._at[:3] < decision.point:
            return None
        self.has_stopped, self.is_pending = True, False
        if send := self._send:
            send(StopReached())
        return decision
