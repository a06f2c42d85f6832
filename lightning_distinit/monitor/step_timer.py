"""Times some of a rank's steps, split into loading data, computing and waiting for other ranks.

A step ends with the optimizer's, whatever the framework. Steps are timed in the windows that
``stragglers.py`` sets. On a GPU the clock is CUDA's events, which are read only once they have passed.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lightning_distinit.compat import step_hooks
from lightning_distinit.monitor.messages import Message, StepTimes
from lightning_distinit.monitor.stragglers import STEPS_IN_A_WINDOW, WINDOWS_IN_A_ROUND, gap_after

DATA, COMPUTING, WAITING = range(3)
_STEPS_TO_WARM_UP = 3
#: Of several optimizers, one counts the steps, until another has taken so many without it.
_STEPS_TO_TAKE_OVER = 8
_MOST_MARKS_IN_A_STEP = 2000

#: The phase that begins, and a time or a CUDA event.
_Mark = tuple[int, Any]


class StepTimer:
    """Outside a window, a step costs it one call."""

    def __init__(self, undo: ExitStack, step: memoryview, send: Callable[[Message], object]) -> None:
        self._step, self._send = step, send
        self._window_hooks = undo.enter_context(ExitStack())
        undo.callback(register_optimizer_step_post_hook(self._on_optimizer_step).remove)
        self._models = step_hooks.ddp_models(undo)
        self._gpu: torch.device | None = None
        self.begin_run(0)

    def begin_run(self, run: int) -> None:
        self._window_hooks.close()
        self._run, self._round, self._round_began = run, 0, time.monotonic()
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._other_steps: dict[int, int] = {}  # By an optimizer's id, since the followed one last stepped.
        self._steps_left = _STEPS_TO_WARM_UP
        """In the present window or gap."""
        self._marks: list[_Mark] | None = None
        self._window: list[list[_Mark]] | None = None
        self._unread: deque[list[list[_Mark]]] = deque()
        self._windows_begun = 0
        self._means: list[tuple[int, ...]] = []

    def end_run(self) -> None:
        """Send what there is. Any later steps are not timed until the next run."""
        if self._optimizer is not None and self._steps_left > 0:
            self._close_window()
            with suppress(RuntimeError):  # After an error on the GPU, every call of CUDA's raises it again.
                self._read_windows()
            self.send_round(is_last=True)
        self._steps_left = -1

    def enter(self, phase: int) -> None:
        if (marks := self._marks) is None:
            return
        if self._is_capturing() or len(marks) > _MOST_MARKS_IN_A_STEP:
            self.skip_step()
        elif self._gpu is None:
            marks.append((phase, time.perf_counter()))
        else:
            marks.append((phase, torch.cuda.Event(enable_timing=True)))  # type: ignore[no-untyped-call]
            marks[-1][1].record(torch.cuda.current_stream(self._gpu))

    @contextmanager
    def during(self, phase: int) -> Iterator[None]:
        earlier = self._marks[-1][0] if self._marks else phase
        if earlier == phase or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(earlier)

    def skip_step(self) -> None:
        """The present step is not an ordinary one."""
        self._marks = None

    def _on_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # A compiled optimizer must not see any state of ours.
            return
        if (followed := self._optimizer and self._optimizer()) is None:
            self._optimizer = weakref.ref(optimizer)
        elif optimizer is not followed:
            steps = self._other_steps[id(optimizer)] = self._other_steps.get(id(optimizer), 0) + 1
            if steps < _STEPS_TO_TAKE_OVER:
                return
            self._optimizer = weakref.ref(optimizer)
            self._step[0] += steps - 1
            self.skip_step()
        self._other_steps.clear()
        self._step[0] = max(self._step[0], 0) + 1
        self._steps_left -= 1
        if self._window is not None or self._steps_left == 0:
            try:
                self._next_step(optimizer)
            except Exception:  # Timing is not worth a job.
                self._close_window()
                self._steps_left = -1

    def _next_step(self, optimizer: Optimizer) -> None:
        self.enter(COMPUTING)
        ended = self._marks
        if ended and self._window is not None:
            self._window.append(ended)
        if self._steps_left == 0:
            self._steps_left = gap_after(self._windows_begun) if self._window is not None else 0
            self._close_window()
            self._read_windows()
        if self._steps_left == 0:
            self._open_window(optimizer)
        if self._window is not None:
            self._marks = ended[-1:] if ended else []
            if not self._marks:
                self.enter(COMPUTING)

    def _open_window(self, optimizer: Optimizer) -> None:
        self._window, self._steps_left = [], STEPS_IN_A_WINDOW
        self._windows_begun += 1
        step_hooks.around_loading(self._window_hooks, partial(self.during, DATA))
        parameter = next(one for group in optimizer.param_groups for one in group["params"])
        self._gpu = parameter.device if parameter.is_cuda else None
        before, after = partial(self.enter, WAITING), partial(self.enter, COMPUTING)
        step_hooks.around_buffer_wait(self._window_hooks, self._models, partial(self.during, WAITING))
        for model in self._models:
            step_hooks.around_gradient_wait(self._window_hooks, model, before, after)

    def _close_window(self) -> None:
        self._window_hooks.close()
        if self._window is not None:
            self._unread.append(self._window)
        self._window = self._marks = None

    def _read_windows(self) -> None:
        while self._unread and not self._is_capturing():
            steps = self._unread[0]
            if self._gpu and not all(event.query() for marks in steps for _, event in marks):
                return
            seconds = [0.0, 0.0, 0.0]
            for marks in self._unread.popleft():
                for (phase, begin), (_, end) in pairwise(marks):
                    seconds[phase] += max(0.0, begin.elapsed_time(end) / 1e3) if self._gpu else end - begin
            self._means.append(tuple(round(1e6 * part / max(1, len(steps))) for part in seconds))
            if len(self._means) == WINDOWS_IN_A_ROUND:
                self.send_round()

    def send_round(self, *, is_last: bool = False) -> None:
        """When the job has failed, another thread calls this for the windows so far."""
        began, self._round_began = self._round_began, time.monotonic()
        data, computing, waiting = zip(*self._means, strict=True) if self._means else ((), (), ())
        seconds = round(self._round_began - began, 1)
        self._send(StepTimes(self._run, self._round, seconds, data, computing, waiting, is_last))
        self._round, self._means = self._round + 1, []

    def _is_capturing(self) -> bool:
        """An event that was recorded or read now would spoil the user's CUDA graph."""
        return self._gpu is not None and torch.cuda.is_current_stream_capturing()
