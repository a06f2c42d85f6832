"""Stops the Trainer of ``transformers`` at an agreed step. The Trainer itself writes the checkpoint."""

from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from lightning_distinit import session
from lightning_distinit.monitor.messages import StopAt
from lightning_distinit.run import loop


class PreemptionCallback(TrainerCallback):  # type: ignore[misc]
    """On SIGTERM, the requeue signal or Slurm's time limit, saves a checkpoint and exits with status 143.

    Call ``lightning_distinit.accelerate.setup()`` first. The checkpoint is the Trainer's usual
    ``checkpoint-STEP`` in its ``output_dir``, whatever the ``save_strategy``.
    """

    def __init__(self) -> None:
        self._run: loop.LoopRun | None = None
        self._stop: StopAt | None = None
        self._has_saved_for_stop = False
        self._saving = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if getattr(args, "enable_jit_checkpoint", False):
            raise ValueError(
                "enable_jit_checkpoint=True makes each rank save by itself on SIGTERM, while"
                " PreemptionCallback makes all save at one step. Leave out enable_jit_checkpoint."
            )
        own = session.current()
        if args.save_only_model and state.is_world_process_zero:
            own.warn_once("With save_only_model=True, a stopped job resumes without its optimizer's state.")
        self._end_run()  # The Trainer calls no hook when train() raises.
        self._run = loop.current_loop(own, "PreemptionCallback")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._exit_if_saved(state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._exit_if_saved(state)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._note_progress()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._note_progress()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """After an epoch's last step we stop at the epoch's end, whose evaluation a resumed job skips."""
        self._pass_boundary(control, can_stop=not float(state.epoch).is_integer())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pass_boundary(control, can_stop=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or args.save_strategy == "best":
            self._expect_save()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Later callbacks may still add to the checkpoint, so the exit waits for the next step or epoch."""
        self._has_saved_for_stop = self._stop is not None
        if not self._has_saved_for_stop:
            self._saving.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_run()

    def _pass_boundary(self, control: Any, *, can_stop: bool) -> None:
        """With ``save_strategy="best"`` an evaluation can cancel the save, so it is asked for until done."""
        self._note_progress()
        if self._run and can_stop and not control.should_training_stop:
            self._stop = self._stop or self._run.pass_step()
            control.should_save |= self._stop is not None
        if control.should_save and not control.should_evaluate:
            self._expect_save()

    def _exit_if_saved(self, state: Any) -> None:
        self._saving.close()
        if self._run and self._stop and self._has_saved_for_stop:
            self._run.save_and_exit(self._stop, f"step {state.global_step}", save=lambda: None)

    def _note_progress(self) -> None:
        if self._run:
            self._run.note_progress()

    def _expect_save(self) -> None:
        """The Trainer has no hook before it saves, so the save counts from the last one that it has."""
        if self._run:
            self._saving.enter_context(self._run.saving())

    def _end_run(self) -> None:
        self._saving.close()
        self._run, self._stop, self._has_saved_for_stop = None, None, False
        loop.end_loop(session.current())
