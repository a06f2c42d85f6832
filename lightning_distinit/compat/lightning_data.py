"""How a Trainer's fit makes its loaders and their iterators."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from lightning_distinit.compat.patching import patch, patch_method

TRAINING, VALIDATION = "training", "validation"
_RELOAD_EPOCHS = {TRAINING: "_last_train_dl_reload_epoch", VALIDATION: "_last_val_dl_reload_epoch"}


def loaders_of(trainer: Any, stage: str) -> list[Any]:
    combined = _loop_of(trainer, stage)._combined_loader
    return [] if combined is None else list(combined.flattened)


def iterate_through(undo: ExitStack, trainer: Any, stand_ins: Callable[[str], list[Any]]) -> None:
    """Make the fit iterate over ``stand_ins(stage)`` in place of that stage's loaders.

    Users still see their own loaders everywhere. Python looks ``__iter__`` up on the class, so the patch is
    on the class, and passes other instances through.
    """
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    kind = import_module(f"{package}.utilities.combined_loader").CombinedLoader
    original = kind.__iter__

    def iterate(combined: Any) -> Any:
        with ExitStack() as meanwhile:
            stages = (VALIDATION, TRAINING) if trainer.evaluating else (TRAINING, VALIDATION)
            for stage in [one for one in stages if _loop_of(trainer, one)._combined_loader is combined][:1]:
                patch(meanwhile, combined, "_flattened", stand_ins(stage))
            return original(combined)

    patch(undo, kind, "__iter__", iterate)


def before_reload(undo: ExitStack, trainer: Any, action: Callable[[], None]) -> None:
    """Call ``action`` whenever ``reload_dataloaders_every_n_epochs`` is about to take effect."""
    loop, setup = trainer.fit_loop, trainer.fit_loop.setup_data

    def setup_data() -> None:
        if loop._should_reload_train_dl:
            action()
        setup()

    patch_method(undo, loop, "setup_data", setup_data)


def reload_epoch(trainer: Any, stage: str) -> float:
    """The epoch in which a stage's loaders were made."""
    return float(getattr(_loop_of(trainer, stage), _RELOAD_EPOCHS[stage]))


def forget_loaders(trainer: Any, stage: str) -> None:
    """Lightning makes them again when it needs them."""
    _loop_of(trainer, stage)._combined_loader = None


def load_as_in(trainer: Any, stage: str, epoch: float | None) -> None:
    """Have Lightning make a stage's loaders, as it did in an earlier epoch."""
    loop = _loop_of(trainer, stage)
    with ExitStack() as meanwhile:
        if trainer.reload_dataloaders_every_n_epochs and epoch is not None and epoch >= 0:
            forget_loaders(trainer, stage)
            for name in ("processed", "completed"):
                patch(meanwhile, trainer.fit_loop.epoch_progress.current, name, int(epoch))
        meanwhile.enter_context(_in_stage(trainer, stage))
        loop.setup_data()
    if epoch is not None:
        setattr(loop, _RELOAD_EPOCHS[stage], epoch)


def loaders_that_teardown_misses(trainer: Any) -> list[Any]:
    """Lightning ends the workers of validation loaders only if it has begun to validate."""
    return loaders_of(trainer, VALIDATION) if _loop_of(trainer, VALIDATION)._data_fetcher is None else []


def is_fetching_ahead(trainer: Any) -> bool:
    """Lightning holds the next batch of a loader with no length, to know when the last one has come."""
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))


def begin_iterating(trainer: Any, finished_once: list[bool]) -> None:
    iter(trainer.fit_loop._data_fetcher)
    if finished_once and len(finished_once) == len(loaders_finished_once(trainer)):
        trainer.fit_loop._combined_loader._iterator._consumed = finished_once


def taken_by_steps(trainer: Any) -> int | None:
    """How many of the epoch's batches a ``training_step(dataloader_iter)`` has taken."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.fetched if hasattr(fetcher, "iterator_wrapper") else None


def set_taken_by_steps(trainer: Any, batches: int) -> None:
    """Lightning is about to add the number of steps, as if each had taken one batch."""
    loop = trainer.fit_loop
    loop._data_fetcher.fetched = batches - loop.epoch_loop.batch_progress.current.ready
    loop._combined_loader._iterator._idx = batches


def loaders_finished_once(trainer: Any) -> list[bool]:
    """In the mode ``max_size_cycle``, which loaders have begun again in this epoch."""
    return list(getattr(getattr(trainer.fit_loop._combined_loader, "_iterator", None), "_consumed", ()))


def is_cycling(trainer: Any) -> bool:
    return bool(trainer.fit_loop._combined_loader._mode == "max_size_cycle")


def loader_states_in(checkpoint: dict[str, Any]) -> list[Any]:
    """What Lightning has collected from this rank's stateful loaders. Its file has only rank 0's."""
    return list(checkpoint["loops"]["fit_loop"].get("state_dict", {}).get("combined_loader", ()))


def hide_loader_states(checkpoint: dict[str, Any]) -> None:
    """Keep Lightning from giving every rank those states. It changes only the outermost dictionary."""
    loops = checkpoint["loops"]
    others = {
        name: one
        for name, one in loops["fit_loop"].get("state_dict", {}).items()
        if name != "combined_loader"
    }
    checkpoint["loops"] = loops | {"fit_loop": loops["fit_loop"] | {"state_dict": others}}


def _loop_of(trainer: Any, stage: str) -> Any:
    return trainer.fit_loop if stage == TRAINING else trainer.fit_loop.epoch_loop.val_loop


@contextmanager
def _in_stage(trainer: Any, stage: str) -> Iterator[None]:
    trainer.validating = stage == VALIDATION
    try:
        yield
    finally:
        trainer.training = True
