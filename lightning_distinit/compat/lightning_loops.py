"""Lightning's Trainer while it runs. Each patch changes one Trainer, not its class."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from lightning_distinit.compat.patching import patch, patch_method


def take_over_signals(
    undo: ExitStack, trainer: Any, after_batch: Callable[[bool], None], after_epoch: Callable[[], None]
) -> bool:
    """Replace Lightning's signal handling with calls at the places where it would itself stop.

    Its handlers run collectives wherever the signal finds each rank, and it broadcasts a flag and waits for
    the GPU before every step. No public hook runs late enough for a checkpoint that resumes exactly.
    ``after_batch`` is told whether the batch was the epoch's last. Returns whether the patch could be made.
    """
    epochs, signals = trainer.fit_loop, getattr(trainer, "_signal_connector", None)
    batches = epochs.epoch_loop
    needed = (
        (signals, "register_signal_handlers"),
        (epochs, "on_advance_end"),
        (batches, "on_advance_end"),
        (type(batches), "_is_training_done"),
    )
    if not all(hasattr(owner, name) for owner, name in needed):
        return False
    end_batch, end_epoch = batches.on_advance_end, epochs.on_advance_end

    def on_batch_end(*args: Any) -> None:
        end_batch(*args)
        after_batch(batches._is_training_done)

    def on_epoch_end() -> None:
        if getattr(epochs, "restarted_mid_epoch", epochs.restarting) and batches.batch_progress.is_last_batch:
            epochs._restarting = False  # Or a resumed epoch would skip its step of a plateau scheduler.
        end_epoch()
        after_epoch()

    patch_method(undo, batches, "on_advance_end", on_batch_end)
    patch_method(undo, epochs, "on_advance_end", on_epoch_end)
    patch_method(undo, batches, "_broadcast_sigterm_tensor", lambda: None)
    patch_method(undo, signals, "register_signal_handlers", lambda: None)
    set_received_sigterm(trainer, False)
    return True


def take_over_resuming(undo: ExitStack, trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Load ``choose(requested)``. Under Slurm, Lightning would load any ``hpc_ckpt_*`` that it finds."""
    connector = getattr(trainer, "_checkpoint_connector", None)
    select = getattr(connector, "_select_ckpt_path", None)
    if select is None:
        return

    def select_path(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as meanwhile:
            outside_slurm = SimpleNamespace(detect=lambda: False)
            patch(meanwhile, sys.modules[type(connector).__module__], "SLURMEnvironment", outside_slurm)
            requested = select(*args, **kwargs)
        return choose(requested)

    patch_method(undo, connector, "_select_ckpt_path", select_path)


def set_received_sigterm(trainer: Any, is_received: bool) -> None:
    """``trainer.received_sigterm`` has no setter."""
    if hasattr(trainer, "_signal_connector"):
        trainer._signal_connector.received_sigterm = is_received


def is_accumulating(trainer: Any) -> bool:
    """Whether gradients are waiting for an optimizer step."""
    return bool(getattr(trainer.fit_loop.epoch_loop, "_should_accumulate", bool)())


def rewind_validation(trainer: Any) -> None:
    """Make a checkpoint that is taken now resume with the whole of this validation, not part or none."""
    progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    progress.reset_on_run()
    progress.total.processed = progress.total.completed
    # One batch begun and not finished is how Lightning recognises an interrupted validation.
    progress.total.ready = progress.total.started = progress.total.completed + (not trainer.sanity_checking)
