"""Lightning's Trainer while it runs. Each patch changes one Trainer, not its class."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_distinit.compat.patching import patch_method


def take_over_signals(
    undo: ExitStack,
    trainer: Any,
    register: Callable[[], None],
    after_batch: Callable[[bool], None],
    after_epoch: Callable[[], None],
) -> bool:
    """Replace Lightning's signal handling with calls at the places where it would itself stop.

    Its handlers run collectives wherever the signal finds each rank, and it broadcasts a flag and waits for
    the GPU before every step. No public hook runs late enough for a checkpoint that resumes exactly.
    ``register`` is called where it would set its handlers, and ``after_batch`` is told whether the batch was
    the epoch's last. Returns whether the patch could be made.
    """
    signals: Any = getattr(trainer, "_signal_connector", None)
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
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

    def remember_handlers() -> None:
        """Lightning's teardown puts these back, which removes any handler that was set during the run."""
        register()
        if hasattr(signals, "_get_current_signal_handlers"):
            signals._original_handlers = signals._get_current_signal_handlers()

    patch_method(undo, batches, "on_advance_end", on_batch_end)
    patch_method(undo, epochs, "on_advance_end", on_epoch_end)
    patch_method(undo, batches, "_broadcast_sigterm_tensor", lambda: None)
    patch_method(undo, signals, "register_signal_handlers", remember_handlers)
    set_received_sigterm(trainer, False)
    return True


def restore_signal_handlers(trainer: Any) -> None:
    """Do now what Lightning would do after the strategy's teardown, when it would bring ours back."""
    getattr(getattr(trainer, "_signal_connector", None), "teardown", str)()


def is_tuning(trainer: Any) -> bool:
    """Whether this fit is the Tuner's, which ends after its search and logs nothing."""
    return any(getattr(callback, "_early_exit", False) is True for callback in trainer.callbacks)


def is_tuners_exit(error: BaseException) -> bool:
    """The Tuner ends a fit with an exception, which Lightning takes for a normal end."""
    return type(error).__name__ == "_TunerExitException"


def skip_checkpoints_if(undo: ExitStack, trainer: Any, must_skip: Callable[[Any], bool]) -> None:
    """Ask ``must_skip(path)`` before each save. The strategy hears only after shards are gathered."""
    save = trainer.save_checkpoint

    def save_unless_skipped(filepath: Any, *args: Any, **kwargs: Any) -> None:
        if not must_skip(filepath):
            save(filepath, *args, **kwargs)

    patch_method(undo, trainer, "save_checkpoint", save_unless_skipped)


def set_received_sigterm(trainer: Any, is_received: bool) -> None:
    """``trainer.received_sigterm`` has no setter."""
    if hasattr(trainer, "_signal_connector"):
        trainer._signal_connector.received_sigterm = is_received


def is_accumulating(trainer: Any) -> bool:
    """Whether gradients are waiting for an optimizer step."""
    return bool(getattr(trainer.fit_loop.epoch_loop, "_should_accumulate", bool)())


def has_evaluation_batches_left(trainer: Any) -> bool:
    loop = None if trainer.training else getattr(trainer, "_active_loop", None)
    return not getattr(getattr(loop, "batch_progress", None), "is_last_batch", True)


def rewind_validation(trainer: Any) -> None:
    """Make a checkpoint that is taken now resume with the whole of this validation, not part or none."""
    progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    progress.reset_on_run()
    progress.total.processed = progress.total.completed
    # One batch begun and not finished is how Lightning recognises an interrupted validation.
    progress.total.ready = progress.total.started = progress.total.completed + (not trainer.sanity_checking)
