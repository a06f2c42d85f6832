"""A run whose loop is the script's own. The script says where a step ends, and saves by itself."""

import logging
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from lightning_distinit import console
from lightning_distinit.compat import interpreter, submitit_handler
from lightning_distinit.errors import LaunchError
from lightning_distinit.monitor.messages import STOPPED_STATUS, StopAt
from lightning_distinit.options import Options, is_none, parse_signal, parse_switch
from lightning_distinit.parallel import collectives, world
from lightning_distinit.run import slurm, workers
from lightning_distinit.run.run import REQUEUE, SIGTERM, Run, RunConfig, end_failed_runs
from lightning_distinit.run.submitit import leave_requeue_to_submitit
from lightning_distinit.session import Session
from lightning_distinit.signals import is_main_thread

_log = logging.getLogger("lightning_distinit")
_USUAL_REQUEUE_SIGNAL: int | None = getattr(signal, "SIGUSR1", None)


@dataclass(frozen=True)
class LoopConfig:
    """What a script has chosen at its start, kept until it reports a first step."""

    failure_guard: bool = True
    stall_timeout: timedelta | None = None
    requeue_signal: int | None = _USUAL_REQUEUE_SIGNAL

    @classmethod
    def parse(cls, options: Options, auto_requeue: object, requeue_signal: object) -> "LoopConfig":
        is_usual = is_none(requeue_signal)
        number = _USUAL_REQUEUE_SIGNAL if is_usual else parse_signal("requeue_signal", requeue_signal)
        requeues = not is_none(auto_requeue) and parse_switch("auto_requeue", auto_requeue)
        return cls(options.failure_guard, options.stall_timeout, number if requeues else None)

    @property
    def requeues(self) -> bool:
        return bool(self.requeue_signal and slurm.job_name())

    @property
    def stop_signals(self) -> dict[int, str]:
        numbers = (self.requeue_signal, submitit_handler.signal_number()) if self.requeues else ()
        return {int(signal.SIGTERM): SIGTERM, **{int(number): REQUEUE for number in numbers if number}}


class LoopRun(Run):
    """It begins with the first step that the script reports, and lasts until ``end_loop`` or the exit."""

    def __init__(self, session: Session, config: LoopConfig) -> None:
        super().__init__(session)
        self.steps = 0
        self.config = RunConfig(
            config.stall_timeout, stop_signals=config.stop_signals, is_saved_by_script=True
        )
        self._hand_over = leave_requeue_to_submitit(self) if config.requeues else None
        self.begin(self.config, session.monitor)
        workers.shield_early_workers()
        if session.is_first(("end the loop at exit", os.getpid())):
            # What follows the script's last line is no stall, and SIGTERM must be able to end it.
            interpreter.when_script_ends(lambda: _end_with_script(session))

    def save_and_exit(self, stop: StopAt, where: str, save: Callable[[], object]) -> NoReturn:
        """All ranks call this at the agreed step. If ``save`` raises on any, the job is not requeued."""
        self.announce_stop(stop, where)
        try:
            with self.saving():
                _call_without_exit(save)
                _barrier()
                if stop.reason == REQUEUE:
                    if self.rank == 0:
                        (self._hand_over or _requeue)()
                    _barrier()  # The first rank to exit may end the Slurm step.
        finally:
            self.end()
        raise SystemExit(STOPPED_STATUS)

    def pass_step(self) -> StopAt | None:
        self.steps += 1
        if self.monitor:
            self.monitor.step[0] = self.steps
        return self.pass_boundary()


def prepare(session: Session, config: LoopConfig) -> None:
    """Call when a script starts. Nothing changes for it until it reports a step."""
    end_loop(session)
    session.loop_config = config
    if config.failure_guard and hasattr(signal, "pthread_sigmask"):
        workers.prepare_for_loop(session, frozenset(config.stop_signals))


def current_loop(session: Session, caller: str) -> LoopRun | None:
    """Begins one if need be. ``None`` inside a Trainer's run, or if the ranks can't agree on a stop."""
    end_failed_runs(session)
    run = session.runs[-1] if session.runs else None
    if isinstance(run, LoopRun):
        return run
    if run and run.config.has_steps:
        run.note_progress()
        return None
    config, size = session.loop_config, world.get_world_size()
    if config is None and size > 1:
        raise LaunchError(
            f"{caller} can't reach the other ranks. First call lightning_distinit.init(),"
            " lightning_distinit.accelerate.setup(), or fabric.launch() with a strategy of"
            " lightning_distinit.fabric."
        )
    config = config or LoopConfig()
    has_guard = session.monitor.world_size == size if session.monitor else size == 1 and config.failure_guard
    if has_guard and is_main_thread():
        return LoopRun(session, config)
    why = "it is not called from the main thread" if has_guard else "the failure guard is off"
    if world.is_main():
        session.warn_once(f"{caller} has no effect, because {why}. SIGTERM ends the job without saving.")
    return None


def end_loop(session: Session) -> None:
    if session.runs and isinstance(session.runs[-1], LoopRun):
        session.runs[-1].end()


def _end_with_script(session: Session) -> None:
    """submitit has the job's result by now, and would run it again for a signal that came after the loop."""
    if session.runs and isinstance(run := session.runs[-1], LoopRun):
        run.is_work_done = True
        run.end()


def _call_without_exit(save: Callable[[], object]) -> None:
    """A function that was written as a signal handler ends with ``sys.exit``, and has saved by then."""
    try:
        save()
    except SystemExit as error:
        if error.code not in (None, 0, STOPPED_STATUS):
            raise


def _barrier() -> None:
    if dist.is_initialized():
        collectives.barrier()


def _requeue() -> None:
    job = slurm.job_name()
    assert job is not None
    if problem := slurm.requeue(job):
        _log.warning("lightning-distinit: Job %s has saved, but was not requeued (%s).", job, problem)
    else:
        console.say(0, f"requeued job {job}")
