"""The rank's end of the failure guard: what it reports to its monitor, and how it ends when told to."""

import atexit
import enum
import faulthandler
import logging
import math
import multiprocessing
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from lightning_distinit import deadlines
from lightning_distinit.compat import c10d, interpreter
from lightning_distinit.compat.exit_status import ExitReporter
from lightning_distinit.monitor import introspection
from lightning_distinit.monitor.connection import Connection
from lightning_distinit.monitor.messages import (
    Awaited,
    CoordinatorLost,
    Detach,
    EndingItself,
    EndJob,
    Exited,
    Exiting,
    Failed,
    Heartbeat,
    Idle,
    Inspect,
    Interrupted,
    Leaving,
    Listening,
    Message,
    Raised,
    RaiseVerdict,
    ReportPosition,
    RunEnded,
    RunStarted,
    Saving,
    ScanChildren,
    SendHeartbeats,
    SignalReceived,
    StopAt,
    Waiting,
)
from lightning_distinit.monitor.rank_inspector import RankInspector
from lightning_distinit.monitor.rank_monitor import DUMP_STACKS
from lightning_distinit.monitor.snapshot import LoopState
from lightning_distinit.monitor.step_timer import StepTimer
from lightning_distinit.monitor.stop_agreement import StopAgreement

_log = logging.getLogger("lightning_distinit")
_SECONDS_BETWEEN_HEARTBEATS = 0.25


@dataclass(frozen=True)
class RankSockets:
    """The rank's ends of the sockets to its monitor."""

    control: Connection
    coordinator: Connection
    """The monitor's. The rank holds it too, so that a dead monitor doesn't look like a dead rank."""
    opened: ExitStack
    """Closes them all."""
    step: memoryview
    status: socket.socket
    signals: socket.socket
    crash: socket.socket


@dataclass(frozen=True)
class RunCallbacks:
    """What the client's thread calls during a run."""

    on_signal: Callable[[int], None] = lambda number: None
    """A signal has arrived, which the main thread may not have handled yet."""
    flush: Callable[[], None] = lambda: None
    """The job has failed because of another rank, and there is little time."""
    loop_state: Callable[[], LoopState] = LoopState
    """The job may be stuck."""


class _Phase(enum.Enum):
    """What the main thread is doing."""

    IDLE = enum.auto()
    RUNNING = enum.auto()
    HANDLING = enum.auto()  # An exception has left the run, and the framework's hooks are handling it.
    RAISED = enum.auto()  # That run has ended, and the script has the exception.
    EXITING = enum.auto()  # The script has ended.
    BLOCKED = enum.auto()  # The job has failed, and the main thread waits for the process to end.


class MonitorClient:
    """Its thread reads the monitor's messages, sends heartbeats, and ends the process when the job fails."""

    def __init__(self, sockets: RankSockets, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.send, self.wakeup = sockets.control.send, sockets.signals
        self.agreement = StopAgreement(rank, self.send)
        self.has_coordinator = True
        self._sockets, self._undo = sockets, sockets.opened
        self._phase, self._run, self._callbacks = _Phase.IDLE, RunStarted(0), RunCallbacks()
        self._progress = self._saves = self._collectives_in_runs = 0
        self._progressed_at = 0.0
        self._background_saves: set[Future[Any]] = set()
        self._saves_lock = threading.RLock()  # A signal handler may save.
        self._failure: Future[EndJob] = Future()
        self._raised_together: dict[int, Future[bool]] = {}  # By run.
        self._is_any_rank_exiting = self._sends_heartbeats = self._is_detached = False
        self._inspector = RankInspector(self._undo, world_size)
        self._is_waiting = self._is_idle = False
        self._awaited_at: int | None = None  # This rank's count of collectives when it heard ``Awaited``.

        self.step = sockets.step
        """``step[0]`` is the step that messages name. Optimizers raise it, and a front end may set it."""
        self.timer = StepTimer(self._undo, self.step, self.send)
        self.exit_reporter = ExitReporter(self._undo, sockets.status)
        if not faulthandler.is_enabled():
            faulthandler.enable(sockets.crash.fileno(), all_threads=True)
            self._undo.callback(faulthandler.disable)
        faulthandler.register(DUMP_STACKS, sockets.crash.fileno(), all_threads=True)
        self._undo.callback(faulthandler.unregister, DUMP_STACKS)
        self.hook_uncaught_exceptions()
        atexit.register(self._at_exit)
        self._undo.callback(atexit.unregister, self._at_exit)
        threading.Thread(target=self._listen, name="distinit-monitor", daemon=True).start()

    def begin_run(self, run: RunStarted, callbacks: RunCallbacks) -> None:
        self._phase, self._run, self._callbacks = _Phase.RUNNING, run, callbacks
        self._sends_heartbeats = bool(run.stall_timeout)
        self._inspector.loop_state, self._awaited_at = callbacks.loop_state, None
        self.timer.end_run()  # A script's steps before its first run are timed too.
        self.timer.begin_run(run.run)
        self.send(run)

    def end_run(self) -> None:
        self._sends_heartbeats = False
        if self._phase in (_Phase.RUNNING, _Phase.HANDLING):
            self._phase = _Phase.IDLE if self._phase is _Phase.RUNNING else _Phase.RAISED
            self._collectives_in_runs = c10d.collective_count()
            self.timer.end_run()
            self.send(RunEnded())

    def note_progress(self) -> None:
        self._progress += 1
        before, self._progressed_at = self._progressed_at, time.monotonic()
        if self._sends_heartbeats and self._progressed_at - before > _SECONDS_BETWEEN_HEARTBEATS:
            # The end of a pause can't wait for the thread's next heartbeat: what follows may hold the GIL.
            self.send(Heartbeat(c10d.collective_count(), self._progress))
        self._block_if_job_failed()

    def scan_children(self) -> None:
        self.send(ScanChildren())

    def is_awaited(self) -> bool:
        """On rank 0: whether all others have exited, or wait in a collective that it has not begun."""
        return c10d.collective_count() == self._awaited_at

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Meanwhile the job doesn't count as stalled, and a failure leaves this rank time to finish."""
        self._block_if_job_failed()
        self.timer.skip_step()
        self._saves += 1
        self._report_saving()
        try:
            yield
        finally:
            self._saves -= 1
            self._report_saving()

    def saving_until(self, written: Future[Any]) -> None:
        """As ``saving``, for a checkpoint that another thread writes while training goes on."""

        def finish(_: object) -> None:
            self._background_saves.discard(written)
            self._report_saving()

        self._background_saves.add(written)
        self._report_saving()
        written.add_done_callback(finish)

    def report_exception(self, error: BaseException) -> None:
        """An exception is leaving the run. If another rank's end has caused it, this doesn't return."""
        self.wait_for_cause(error)
        if self._phase is _Phase.RUNNING:
            self._phase, self._sends_heartbeats = _Phase.HANDLING, True
            text, traceback = introspection.describe(error), introspection.traceback_of(error)
            self.send(Raised(text, traceback, c10d.collective_count()))

    def wait_for_cause(self, error: BaseException) -> None:
        """If another rank's end has caused the error, this doesn't return."""
        if introspection.is_broken_collective(error) and self.has_coordinator and self.world_size > 1:
            self._inspector.broken_by = error
            try:
                wait([self._failure], deadlines.CAUSE)
                if self._is_any_rank_exiting:
                    wait([self._failure], deadlines.CAUSE_OF_EXIT - deadlines.CAUSE)
            finally:
                self._inspector.broken_by = None
            if self._failure.done():
                self._block()

    def may_use_collectives(self) -> bool:
        """Not while handling an exception that the other ranks don't have: they would never answer."""
        if self._failure.done() and self.agreement.has_stopped:
            return False
        if self._phase is not _Phase.HANDLING or not self.has_coordinator:
            return True
        verdict = self._raised_together.setdefault(self._run.run, Future())
        either: list[Future[Any]] = [verdict, self._failure]
        wait(either, deadlines.RAISE_TOGETHER + 2, FIRST_COMPLETED)
        return verdict.done() and verdict.result() and not self._failure.done()

    def hook_uncaught_exceptions(self) -> None:
        interpreter.on_uncaught_exception(self._undo, self._on_uncaught)

    def close(self, *, in_fork: bool = False) -> None:
        """Leave the job as a healthy rank. A forked child only lets go of what it has inherited."""
        self._is_detached = True
        if not in_fork:
            self.send(Leaving())
            self.exit_reporter.report(0)
        self._undo.close()

    def _report_saving(self) -> None:
        with self._saves_lock:  # Or an older report could overtake a newer one.
            self.send(Saving(bool(self._saves or self._background_saves)))

    def _block_if_job_failed(self) -> None:
        """A rank must not train on, nor begin a checkpoint except after a stop or its own exception."""
        is_training = self._phase in (_Phase.IDLE, _Phase.RUNNING) and not self.agreement.has_stopped
        if self._failure.done() and is_training:
            self._block()

    def _block(self) -> NoReturn:
        self._phase = _Phase.BLOCKED
        while True:
            with suppress(BaseException):
                time.sleep(60)

    def _on_uncaught(self, error: BaseException, show: Callable[[], None]) -> None:
        if self._is_detached or self._phase is _Phase.EXITING or introspection.is_interactive():
            show()
            return
        self.wait_for_cause(error)
        self._phase, cause = _Phase.EXITING, f"raised {introspection.describe(error)}"
        if is_ctrl_c := isinstance(error, KeyboardInterrupt):
            self.send(Interrupted())
        self.send(
            Failed(cause, 1, introspection.traceback_of(error), "interrupt" if is_ctrl_c else "exception")
        )
        first = self._failure.result() if wait([self._failure], deadlines.CAUSE).done else None
        # The same error is shown once: by the first rank that has it, unless its monitor has done so.
        if first is None or first.cause != cause or (first.rank == self.rank and not first.traceback):
            show()

    def _at_exit(self) -> None:
        if not self._is_detached:
            self._phase = _Phase.EXITING
            self.timer.end_run()
            if not self._failure.done():
                _quietly(lambda: self.send(self._inspector.last_snapshot()))
            self.send(Exiting())

    # The rest runs in the client's thread.

    def _listen(self) -> None:
        control, readable = self._sockets.control, select.poll()
        readable.register(control, select.POLLIN)
        timer = introspection.WaitTimer()
        self.send(Listening(threading.get_native_id()))
        while not self._is_detached:
            messages = control.receive() if readable.poll(_SECONDS_BETWEEN_HEARTBEATS * 1000) else []
            if messages is None and not self._is_detached:
                self._sockets.coordinator.send(Exited(0))
                self._go_on_alone("The guard's monitor process has died")
                return
            _quietly(self._report_waits)
            for message in messages or ():
                self._handle(message)
            if self._sends_heartbeats:
                facts = *timer.look(), introspection.is_group_asynchronous(), introspection.is_in_debugger()
                self.send(Heartbeat(c10d.collective_count(), self._progress, *facts))
            control.flush()

    def _report_waits(self) -> None:
        collectives = c10d.collective_count()
        is_waiting = self._inspector.is_waiting((collectives, self._progress, self.step[0]))
        is_in_steps = self._phase is _Phase.RUNNING and self._run.has_steps
        is_idle = is_in_steps and self._inspector.still_for >= deadlines.IDLE
        if is_waiting != self._is_waiting:
            self.send(Waiting(is_waiting, collectives))
        if is_idle != self._is_idle:
            self.send(Idle(is_idle))
        self._is_waiting, self._is_idle = is_waiting, is_idle

    def _handle(self, message: Message) -> None:
        match message:
            case EndJob():
                self._end_process(message)
            case Inspect():
                _quietly(lambda: self.send(self._inspector.snapshot(message, is_saving=bool(self._saves))))
            case Awaited(collectives):
                self._awaited_at = own if (own := c10d.collective_count()) < collectives else None
            case ReportPosition():
                self._sends_heartbeats = True
                self.send(self.agreement.report_position())
            case StopAt():
                self.agreement.decide(message)
            case RaiseVerdict(run, together):
                self._raised_together.setdefault(run, Future()).set_result(together)
            case SignalReceived(number):
                self._callbacks.on_signal(number)
            case SendHeartbeats():
                self._sends_heartbeats = True
            case Exiting():
                self._is_any_rank_exiting = True
            case Detach():
                self._is_detached = True
            case CoordinatorLost(warning):
                self._go_on_alone(warning)

    def _go_on_alone(self, warning: str) -> None:
        self.has_coordinator = False
        self.agreement.go_on_alone()
        if warning:
            _log.warning(
                "lightning-distinit: %s. Training goes on, but a failure may now hang the job.", warning
            )

    def _end_process(self, failure: EndJob) -> None:
        """End this rank at once, unless it has work of its own to finish first."""
        deadline = time.monotonic() + deadlines.EXIT_WORK
        self.send(EndingItself(deadlines.EXIT_WORK))
        self._failure.set_result(failure)
        _quietly(self.timer.send_round)
        threads_deadline, timer = math.inf, introspection.WaitTimer()
        while self._has_own_work() and time.monotonic() < deadline:
            waited, _, _ = timer.look()
            if waited > deadlines.COLLECTIVE and introspection.is_in_collective():  # It can't complete.
                break
            if introspection.is_in_debugger():
                self._is_detached = True
                self.send(Detach())
                return
            if not threading.main_thread().is_alive():
                threads_deadline = min(threads_deadline, time.monotonic() + deadlines.THREADS)
            if time.monotonic() > threads_deadline and has_other_threads():
                break
            time.sleep(0.1)
        wait(self._background_saves.copy(), max(0.0, deadline - time.monotonic()))
        if self._phase is not _Phase.EXITING:
            self.send(EndingItself(deadlines.FLUSH + deadlines.RESPOND))
            flusher = threading.Thread(target=_quietly, args=(self._callbacks.flush,), daemon=True)
            with suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                flusher.start()
                flusher.join(deadlines.FLUSH)
            if multiprocessing.parent_process():  # The parent reports the first rank to exit.
                time.sleep(1)
        self.send(EndingItself(deadlines.RESPOND))  # The output may be a pipe that nobody reads.
        exit_now(failure.status)

    def _has_own_work(self) -> bool:
        """Saving, exiting, or handling a stop or its own exception."""
        if self._phase is _Phase.BLOCKED:
            return False
        if self._saves or self.agreement.has_stopped or self._phase in (_Phase.HANDLING, _Phase.EXITING):
            return True
        # A script that has left its except block and run a collective has put the exception behind it.
        return self._phase is _Phase.RAISED and (
            interpreter.is_main_thread_handling_exception()
            or c10d.collective_count() == self._collectives_in_runs
        )


def has_other_threads() -> bool:
    """Whether any thread but the main one keeps the process from exiting."""
    main = threading.main_thread()
    return any(thread is not main and not thread.daemon for thread in threading.enumerate())


def exit_now(status: int) -> NoReturn:
    """Exit with the output flushed, and without waiting for any other thread."""
    for stream in (sys.stdout, sys.stderr):
        _quietly(getattr(stream, "flush", str))
    os._exit(status)


def _quietly(action: Callable[[], object]) -> None:
    with suppress(Exception):
        action()
