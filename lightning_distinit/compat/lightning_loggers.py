"""Points Lightning's loggers at an earlier log. They take its place only as arguments of their constructors.

The changes are meant to last beyond the fit, so that a later ``test`` writes to the same log.
"""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lightning_distinit.compat.patching import patch, patch_method


def kind_of(logger: Any) -> str | None:
    """The name of the class of Lightning's from which ``logger`` derives, if we can reopen its log."""
    needs = {
        "CSVLogger": ("_root_dir", "_save_dir", "_name", "_version", "_experiment"),
        "TensorBoardLogger": ("_root_dir", "_name", "_version", "_experiment"),
        "WandbLogger": ("_wandb_init", "_id", "_experiment"),
        "MLFlowLogger": ("_run_id",),
    }
    for base in type(logger).__mro__:
        is_lightnings = base.__module__.startswith(("lightning.pytorch.", "pytorch_lightning."))
        if is_lightnings and all(hasattr(logger, name) for name in needs.get(base.__name__, ("",))):
            can_keep_rows = base.__name__ != "CSVLogger" or _csv_writer_class(logger)
            return base.__name__ if can_keep_rows else None
    return None


def reopen_folder(logger: Any, save_dir: str, name: str, version: int | str) -> None:
    """For ``CSVLogger`` and ``TensorBoardLogger``. What the script has already logged stays where it is."""
    if logger._experiment is not None:
        logger.finalize("success")
    logger._root_dir, logger._name, logger._version, logger._experiment = save_dir, name, version, None
    if hasattr(logger, "_save_dir"):
        logger._save_dir = save_dir


def reopen_run(logger: Any, run: str) -> bool:
    """For ``WandbLogger`` and ``MLFlowLogger``. It is too late once the logger has a run."""
    if kind_of(logger) == "MLFlowLogger":
        logger._run_id = logger._run_id or run
        return bool(logger._run_id == run)
    if logger._experiment is None and logger._id is None:
        logger._id = logger._wandb_init["id"] = run
    return bool(logger.version == run)


def open_csv(undo: ExitStack, logger: Any, columns: list[str], is_there: Callable[[Any, Any], bool]) -> None:
    """Open the writer, which would otherwise delete ``metrics.csv``, and would not know its columns.

    Until ``undo``, it leaves out each row for which ``is_there(metrics, step)``.
    """
    with ExitStack() as meanwhile:
        patch(meanwhile, _csv_writer_class(logger), "_check_log_dir_exists", lambda self: None)
        writer = logger.experiment
    writer.metrics_keys, log = columns, writer.log_metrics

    def log_unless_there(metrics: Any, step: Any = None) -> None:
        if not is_there(metrics, step):
            log(metrics, step)

    patch_method(undo, writer, "log_metrics", log_unless_there)


def rows_set_aside(logger: Any) -> dict[int, dict[str, str]]:
    """Kept on the logger, because fits can share a ``metrics.csv`` only by sharing their logger."""
    rows: dict[int, dict[str, str]] = vars(logger).setdefault("_distinit_rows_set_aside", {})
    return rows


def current_step(trainer: Any) -> int:
    """The highest step of the rows that belong to the batches which have been trained."""
    stepped = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
    return int(min(stepped, trainer.global_step - 1))


def checkpoint_folder(trainer: Any, callback: Any) -> Any:
    """Where a ``ModelCheckpoint`` will save. It works that out only in its ``setup``."""
    resolve = getattr(callback, "_ModelCheckpoint__resolve_ckpt_dir", None)
    return resolve(trainer) if resolve else callback.dirpath


def _csv_writer_class(logger: Any) -> Any:
    fabrics = next(base for base in reversed(type(logger).__mro__) if base.__name__ == "CSVLogger")
    writer = getattr(import_module(fabrics.__module__), "_ExperimentWriter", None)
    return writer if hasattr(writer, "_check_log_dir_exists") else None
