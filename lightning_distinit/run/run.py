"""``Run``: progress, the agreed stop, saving and requeueing, for any front end."""

import atexit
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from lightning_distinit import console, deadlines
from lightning_distinit.monitor import introspection
from lightning_distinit.monitor.client import MonitorClient, RunCallbacks, exit_now, has_other_threads
from lightning_distinit.monitor.messages import (
    STOPPED_STATUS,
    CtrlCHandled,
    RunStarted,
    StopAt,
)
from lightning_distinit.monitor.snapshot import LoopState
from lightning_distinit.monitor.stop_agreement import StopAgreement
from lightning_distinit.run import slurm
from lightning_distinit.run.requeue import Requeue
from lightning_distinit.session import Session

SIGTERM = "received SIGTERM"
REQUEUE = "received the requeue signal"
TIME_LIMIT = "saw the job's time limit coming"


@dataclass(frozen=True)
class RunConfig:
    """Signals, checkpoints and the stall timeout for one fit or test."""

    stall_timeout: timedelta | None = None
    has_steps: bool = True
    """Whether the front end calls ``pass_boundary``. Otherwise the run can't stop at an agreed step."""
    stop_signals: Mapping[int, str] = field(default_factory=dict)
    """The reason for a stop that each signal gives."""
    checkpoint: str | Path | None = None
    """Where to save on SIGTERM, or ahead of Slurm's time limit."""
    is_saved_by_script: bool = False
    """If so, the run stops ahead of the time limit although it has no ``checkpoint``."""
    requeue: Requeue | None = None
    flush: Callable[[], None] = lambda: None
    """Called from another thread, with little time, when another rank has failed."""
    loop_state: Callable[[], LoopState] = LoopState
    """Called from another thread, when the job may be stuck."""


def end_failed_runs(session: Session) -> None:
    """A run whose exception hooks have raised was never ended."""
    while session.runs and session.runs[-1].error is not None:
        session.runs[-1].end()


class Run:
    """A front end makes one, calls ``begin`` once the ranks have joined, and ``end`` when all is over.

    Runs nest. Inside a run that has steps, such as a fit whose callback runs another Trainer, the inner run
    only counts as progress, and the ranks stop at the outer run's next step.
    """

    def __init__(self, session: Session) -> None:
        end_failed_runs(session)
        self.session, self.config = session, RunConfig()
        self.undo = ExitStack()
        """Closed when the run ends or raises."""
        self.is_nested = any(run.config.has_steps for run in session.runs)
        self.monitor: MonitorClient | None = None
        """``None`` in a job of one rank, which can stop without asking anybody."""
        self.rank = 0
        self.agreement: StopAgreement | None = None
        """Set while this run decides where the ranks stop."""
        self.has_stopped = False
        self.is_work_done = False
        """Whether the run ends because its script has, so that nothing is left to requeue."""
        self.error: BaseException | None = None
        self._ctrl_c_at = 0.0
        session.runs.append(self)

    def begin(self, config: RunConfig, monitor: MonitorClient | None) -> None:
        self.config, self.monitor, self.rank = config, monitor, monitor.rank if monitor else 0
        if self.is_nested:
            return
        self._take_charge()
        if (config.checkpoint or config.is_saved_by_script) and self.rank == 0:
            is_over = threading.Event()
            self.undo.callback(is_over.set)
            slurm.watch_time_limit(is_over, lambda: self.request_stop(TIME_LIMIT))

    def fail(self, error: BaseException, *, is_stop: bool = False) -> None:
        """An exception is leaving the run. If another rank's end has caused it, this doesn't return."""
        monitor = self.session.monitor
        if monitor and not is_stop:
            if self.agreement:
                monitor.report_exception(error)
                self.session.workers.is_hurried = True
            else:
                monitor.wait_for_cause(error)
        self.error = error
        self.undo.close()

    def end(self) -> None:
        """Call after the framework has handled any exception."""
        self.undo.close()
        runs = self.session.runs
        if self not in runs:
            return
        runs.remove(self)
        if self.agreement is None:
            return
        self.session.workers.switch(False)
        if self.monitor:
            self.monitor.end_run()
        if not self.has_stopped:
            self.session.signals.restore()
            if runs and runs[-1].agreement and self.error is None:
                runs[-1]._take_charge()

    def note_progress(self) -> None:
        if self.monitor:
            self.monitor.note_progress()

    def pass_boundary(self, batches: int = 0) -> StopAt | None:
        """Call where every rank could stop. ``batches`` of an evaluation follow, on this rank."""
        self.note_progress()
        return self.agreement.pass_boundary(batches) if self.agreement else None

    def pass_evaluation_batch(self) -> StopAt | None:
        self.note_progress()
        return self.agreement.pass_batch() if self.agreement else None

    def request_stop(self, reason: str) -> None:
        if self.agreement:
            self.agreement.request(reason)

    def stop(
        self, stop: StopAt, step: int, save: Callable[[str | Path], None], barrier: Callable[[], None]
    ) -> None:
        """Save and requeue at the agreed point. The front end then exits with ``STOPPED_STATUS``."""
        self.announce_stop(stop, f"step {step}")
        is_first = self.rank == 0
        requeue = self.config.requeue if stop.reason == REQUEUE else None
        if path := requeue.path if requeue else self.config.checkpoint:
            save(path)
            barrier()
            if is_first:
                console.say(self.rank, f"saved {path}")
        if requeue:
            with self.saving():
                if is_first:
                    requeue.submit()
                barrier()  # The first rank to exit may end the Slurm step.
        elif stop.reason == REQUEUE and is_first:
            console.say(self.rank, "the job is not requeued, because only fit can be resumed")

    def announce_stop(self, stop: StopAt, where: str) -> None:
        """From here on, no further signal disturbs the save or the exit."""
        self.has_stopped = True
        self._prepare_exit()
        console.say(self.rank, f"stopping at {where}: rank {stop.rank} on {stop.host} {stop.reason}")

    def saving(self) -> AbstractContextManager[None]:
        return self.monitor.saving() if self.monitor else nullcontext()

    def may_use_collectives(self) -> bool:
        """Not while handling an exception that the other ranks don't have: they would never answer."""
        self.note_progress()
        return self.monitor is None or self.monitor.may_use_collectives()

    @property
    def is_broken(self) -> bool:
        """Whether a collective has failed, so that the weights can't be trusted."""
        return bool(self.monitor and self.error and introspection.is_broken_collective(self.error))

    def _take_charge(self) -> None:
        config, monitor, signals = self.config, self.monitor, self.session.signals
        alone = self.session.lone_agreement = self.session.lone_agreement or StopAgreement(0, None)
        self.agreement = monitor.agreement if monitor else alone
        number = self.agreement.begin_run()
        signals.install(config.stop_signals, self._on_signal, monitor.wakeup if monitor else None)
        self.session.workers.signals = frozenset(config.stop_signals)
        self.session.workers.switch(config.has_steps)
        if monitor is None:
            return
        is_timed = config.stall_timeout and not introspection.is_in_debugger()
        started = RunStarted(
            run=number,
            stall_timeout=config.stall_timeout.total_seconds() if config.stall_timeout and is_timed else 0.0,
            has_steps=config.has_steps,
            watches_ctrl_c=signals.handles(signal.SIGINT) and not introspection.is_interactive(),
        )
        monitor.begin_run(started, RunCallbacks(self._on_early_signal, config.flush, config.loop_state))

    def _on_signal(self, number: int) -> None:
        """In the main thread, as a signal handler."""
        if number in self.config.stop_signals:
            self.request_stop(self.config.stop_signals[number])
        elif self.monitor:
            self._ctrl_c_at = time.monotonic()
            self.monitor.send(CtrlCHandled())

    def _on_early_signal(self, number: int) -> None:
        """In the monitor client's thread. The main thread may be in a collective, and see it much later."""
        if number in self.config.stop_signals:
            if self.session.signals.handles(number):  # Otherwise the user has taken the signal over.
                self.request_stop(self.config.stop_signals[number])
        elif number == signal.SIGINT and self.monitor:
            was_handled = time.monotonic() - self._ctrl_c_at < 1
            if was_handled or not self.session.signals.handles(number) or introspection.is_in_debugger():
                self.monitor.send(CtrlCHandled())

    def _prepare_exit(self) -> None:
        signals = self.session.signals
        signals.is_kept_for_exit = self.session.workers.is_hurried = True
        atexit.register(signals.ignore_at_exit)

        def exit_despite_threads() -> None:
            threading.main_thread().join()
            time.sleep(deadlines.THREADS)
            if signals.is_kept_for_exit and has_other_threads():
                exit_now(STOPPED_STATUS)

        threading.Thread(target=exit_despite_threads, name="distinit-exit", daemon=True).start()
