"""Runs the rounds of the L2 trial on one rank, without waiting for the GPU or for another rank."""

import random
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_distinit.gpu.l2 import SIZES
from lightning_distinit.gpu.l2_plan import DEFAULT, Plan, next_plan


class Trial:
    """Follows a ``plan``, and proposes the next one when its round has ended.

    ``record_event`` returns a CUDA event that it has queued. ``agree`` gets the step at which the round began
    and this rank's proposal, and returns the plan that all ranks follow.
    """

    def __init__(
        self,
        default: int,
        set_size: Callable[[int], object],
        record_event: Callable[[], Any],
        agree: Callable[[int, Plan], Plan],
        seed: int | None = None,
    ) -> None:
        self._default, self._size = default, DEFAULT
        self._set_size, self._record_event, self._agree = set_size, record_event, agree
        self._random = random.Random(seed)
        self._block = self._lag = 0
        self._follow(Plan())

    def before_step(self, step: int) -> None:
        """Call from step ``plan.start`` on, for as long as there are ``plan.sizes``."""
        plan = self.plan
        self._read_events()
        block = (step - plan.start) // plan.block_steps
        if block >= len(plan.sizes):
            candidates = [size for size in SIZES if size != self._default]
            proposal = next_plan(plan, self._seconds, self._lag, candidates, coin=self._random.random() < 0.5)
            self._follow(self._agree(plan.start, proposal))
            self.pause()
            return
        if block != self._block:
            # The driver doesn't say whether a new size applies to queued work, so those steps don't count.
            self._events.clear()
            self._block = block
        self._use(plan.sizes[block])
        self._events.append(self._record_event())

    def pause(self) -> None:
        """Take the candidate off the GPU, because something other than a training step follows."""
        self._use(self.plan.choice)

    def _follow(self, plan: Plan) -> None:
        self.plan, self._block, self._lag = plan, 0, 0
        self._events: deque[Any] = deque()
        """The starts of the block's steps that the GPU has not finished."""
        self._seconds: list[list[float]] = [[] for _ in plan.sizes]

    def _read_events(self) -> None:
        events = self._events
        while len(events) > 1 and events[0].query() and events[1].query():
            self._seconds[self._block].append(events.popleft().elapsed_time(events[0]) / 1e3)
        self._lag = max(self._lag, len(events) - 1)

    def _use(self, size: int) -> None:
        if size != self._size:
            self._size = size  # First, because a call that fails may have changed it all the same.
            self._set_size(self._default if size == DEFAULT else size)
