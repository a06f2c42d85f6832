"""Under submitit, a run saves at the agreed step first, and only then lets submitit requeue the job."""

from collections.abc import Callable
from dataclasses import replace

from lightning_distinit.compat import submitit_handler
from lightning_distinit.run.run import REQUEUE, Run
from lightning_distinit.signals import is_main_thread


def leave_requeue_to_submitit(run: Run) -> Callable[[], None] | None:
    """Call before the run begins. Returns what rank 0 calls to requeue, or ``None`` outside submitit."""
    held = submitit_handler.hold(run.session.undo) if is_main_thread() else None
    if held is None:
        return None
    refusals: list[Exception] = []
    has_handed_over = False

    def hand_over() -> None:
        nonlocal has_handed_over
        has_handed_over = True
        try:
            held.requeue()
        except Exception as error:  # The other ranks are waiting for this one. It raises when they are free.
            refusals.append(error)

    def release() -> None:
        is_owed, held.is_pending = held.is_pending and not has_handed_over, False
        if not run.has_stopped:
            held.must_wait = lambda: False
            if is_owed and not run.is_work_done:
                held(held.number, None)
        elif is_owed and run.rank == 0:
            hand_over()  # Slurm preempts a job with SIGTERM, and sends submitit's signal along with it.
        if refusals:
            raise refusals[0]

    held.must_wait = lambda: run.agreement is not None and held.number in run.config.stop_signals
    run.config = replace(run.config, stop_signals={**run.config.stop_signals, held.number: REQUEUE})
    run.undo.callback(release)
    return hand_over
