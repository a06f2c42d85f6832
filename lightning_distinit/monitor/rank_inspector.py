"""Looks at the rank's main thread from another thread, without touching it."""

import linecache
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType

import torch.distributed as dist

from lightning_distinit import deadlines
from lightning_distinit.compat import flight_recorder, interpreter, library_frames, lightning_results
from lightning_distinit.monitor import introspection, snapshot, stacks
from lightning_distinit.monitor.messages import Inspect, Snapshot
from lightning_distinit.monitor.snapshot import Collective, LoopState

_FINISHED_ENTRIES, _UNFINISHED_ENTRIES = 10, 6
_SECONDS_BETWEEN_LOOKS = 1.0
_BUSY_SHARE_OF_CPU = 0.1
_STANDARD_LIBRARY = linecache.__file__.removesuffix("linecache.py")


class RankInspector:
    """Tells whether the rank is waiting for others, and where. It is idle while the rank moves."""

    def __init__(self, undo: ExitStack, world_size: int) -> None:
        self.loop_state: Callable[[], LoopState] = LoopState
        self.broken_by: BaseException | None = None
        """The error of a collective, while the rank waits to hear what has caused it."""
        self.still_for = 0.0
        """Seconds since the rank last moved."""
        self._world_size, self._record = world_size, flight_recorder.FlightRecorder(undo)
        self._position: object = None
        self._counters: list[tuple[int, int]] | None = None
        self._has_unfinished: bool | None = None
        self._is_waiting = self._was_in_call = False
        self._ticked_at = self._next_look = self._cpu_time = 0.0

    def is_waiting(self, position: object) -> bool:
        """Call it several times a second. ``position`` must change whenever the rank makes progress."""
        now = time.monotonic()
        self.still_for += min(now - self._ticked_at, 1.0)  # Time in which it was suspended doesn't count.
        self._ticked_at = now
        if position != self._position:
            self._position, self._was_in_call = position, False
            self._start_anew(None)
        elif self.still_for >= self._next_look:
            self._next_look = self.still_for + _SECONDS_BETWEEN_LOOKS
            counters, earlier = self._record.group_counters(), self._counters
            self._counters = counters
            # Another group is at work, the GPU is catching up, or a call such as `recv` has returned.
            if self._has_left_a_call() or earlier not in (None, counters):
                self._start_anew(counters)
            is_held = self._is_held(counters)
            self._is_waiting = is_held and self.still_for >= deadlines.COLLECTIVE
        return self._is_waiting or self.broken_by is not None

    def snapshot(self, inspect: Inspect, *, is_saving: bool) -> Snapshot:
        error = self.broken_by
        frames = _frames_of(error) if error else _walk(interpreter.main_thread_frame())
        stack = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
        # When the job is ending, there is no time to see whether a wait will last.
        is_waiting = self._is_waiting or (inspect.is_final and self._is_in_any_collective())
        is_in_debugger = introspection.is_in_debugger()
        if is_in_debugger and not is_waiting:
            state = snapshot.DEBUGGING
        elif error or is_waiting:
            state = snapshot.BROKEN if error else snapshot.WAITING
        elif is_saving or stacks.is_loading_data(stack):
            state = snapshot.SAVING if is_saving else snapshot.LOADING
        else:
            state = snapshot.RUNNING
        found = Snapshot(inspect.number, state, site=stacks.site_of(stack), stack=stacks.to_text(stack))
        if state not in snapshot.BLOCKED:
            return found
        entries = self._record.recent_entries(_FINISHED_ENTRIES, _UNFINISHED_ENTRIES)
        # A collective that has failed counts as finished.
        held_by = [e for e in entries[-1:] if _is_inside(e, stack)] if error else _unfinished(entries)
        first = next(iter(held_by), None)
        operation = first.operation if first else stacks.collective_of(stack)
        return replace(
            found,
            operation=operation,
            site=stacks.site_of(first.frames) if first and first.frames else found.site,
            metric=lightning_results.metric_being_synced(frame for frame, _ in frames),
            collectives=self._collectives(entries, [e for e in held_by if _holds_rank(e, stack)]),
            loop=self.loop_state(),
            is_in_debugger=is_in_debugger,
        )

    def last_snapshot(self) -> Snapshot:
        """At the rank's exit. Without a group, the record may refer to what has been freed."""
        entries = self._record.recent_entries(_FINISHED_ENTRIES, sys.maxsize) if self._has_group() else []
        collectives = self._collectives(entries, [])[-_FINISHED_ENTRIES:]
        return Snapshot(0, snapshot.EXITED, collectives=collectives, loop=self.loop_state())

    def _start_anew(self, counters: list[tuple[int, int]] | None) -> None:
        self.still_for, self._next_look = 0.0, _SECONDS_BETWEEN_LOOKS
        self._counters, self._has_unfinished, self._is_waiting = counters, None, False

    def _has_left_a_call(self) -> bool:
        """Whether the main thread is in another call of torch.distributed's than at the last look."""
        was_in_call, frame = self._was_in_call, introspection.collective_frame()
        self._was_in_call = frame is not None
        return frame is not None and interpreter.mark_as_seen(frame) and was_in_call

    def _is_held(self, counters: list[tuple[int, int]]) -> bool:
        cpu_time, earlier = time.process_time(), self._cpu_time
        self._cpu_time = cpu_time
        if introspection.is_in_collective() or _is_in_native_wait():
            return True
        if not counters:  # There is no record. A backward pass that uses no CPU is waiting for gradients.
            is_idle = cpu_time - earlier < _BUSY_SHARE_OF_CPU * _SECONDS_BETWEEN_LOOKS
            return is_idle and self._has_group() and introspection.is_in_backward()
        if self.still_for < deadlines.COLLECTIVE or all(begun <= finished for begun, finished in counters):
            return False
        if self._has_unfinished is None:
            self._has_unfinished = self._record.has_unfinished()
        return self._has_unfinished

    def _is_in_any_collective(self) -> bool:
        return introspection.is_in_collective() or self._record.has_unfinished()

    def _has_group(self) -> bool:
        """Whether there is a default group of all ranks. A rank may also train alone for a while."""
        try:
            return bool(dist.is_initialized() and dist.get_world_size() == self._world_size > 1)
        except (ValueError, RuntimeError):  # It is being destroyed.
            return False

    def _collectives(
        self, entries: list[flight_recorder.Entry], awaited: list[flight_recorder.Entry]
    ) -> tuple[Collective, ...]:
        if not self._has_group():
            return ()
        return tuple(
            Collective(e.number, e.operation, e.backend, e.size, e in awaited, _site_of(e))
            for e in entries
            if e.number
        )


def _is_in_native_wait() -> bool:
    """As for ``irecv``, which is in no record. Python's own waits have a frame in the standard library."""
    if (frame := interpreter.main_thread_frame()) is None:
        return False
    file = frame.f_code.co_filename
    is_pythons = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return not is_pythons and ".wait()" in linecache.getline(file, frame.f_lineno or 0)


def _walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(frame))[::-1] if frame else []


def _frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The stack as it was when the error was thrown."""
    inner = list(traceback.walk_tb(error.__traceback__))
    return _walk(inner[0][0].f_back) + inner if inner else []


def _site_of(entry: flight_recorder.Entry) -> snapshot.Site:
    if entry.frames:
        return stacks.site_of(entry.frames)
    return snapshot.Site(call=library_frames.GRADIENTS if entry.operation == "all_reduce" else "")


def _unfinished(entries: list[flight_recorder.Entry]) -> list[flight_recorder.Entry]:
    return [entry for entry in entries if not entry.is_finished]


def _is_inside(entry: flight_recorder.Entry, stack: list[stacks.Frame]) -> bool:
    """Whether the thread is still in the call that has begun the collective, if at a later line of it."""
    begun_at, now = ([(file, name) for file, _, name in one[-3:]] for one in (entry.frames, stack))
    return bool(begun_at) and begun_at == now and stacks.site_of(entry.frames) == stacks.site_of(stack)


def _holds_rank(entry: flight_recorder.Entry, stack: list[stacks.Frame]) -> bool:
    """NCCL runs a group's collectives in order, and its watchdog ends a process in which one is stuck."""
    return entry.backend == "nccl" or _is_inside(entry, stack)
