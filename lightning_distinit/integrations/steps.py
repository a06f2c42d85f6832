"""``end_step``, by which a hand-written loop gets what a Trainer's hooks give."""

from collections.abc import Callable

from lightning_distinit import session
from lightning_distinit.errors import shorten
from lightning_distinit.run import loop


def end_step(on_stop: Callable[[], object]) -> None:
    """Mark the end of a training step. Call it on every rank, equally often, after the optimizer's step.

    It returns at once, with no collective, until SIGTERM, the requeue signal or Slurm's time limit asks for a
    stop. All ranks then call ``on_stop`` at the same step, and exit with status 143.

    Args:
        on_stop: Saves what the script needs to resume. It takes no argument, and may use collectives.
    """
    if not callable(on_stop):
        raise TypeError(
            f"on_stop={shorten(repr(on_stop))} is not a function. Pass the function that saves without"
            " calling it, as in end_step(on_stop=save)."
        )
    if (run := loop.current_loop(session.current(), "end_step()")) and (stop := run.pass_step()):
        run.save_and_exit(stop, f"call {run.steps} of end_step()", on_stop)
