"""Lets a restarted fit go on in the logs and checkpoint folders of the fit that was interrupted.

``describe`` gives plain data for a checkpoint, and ``reopen`` takes it before Lightning opens any logger.
"""

import logging
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_distinit.compat import lightning_loggers
from lightning_distinit.integrations import packages
from lightning_distinit.run import paths
from lightning_distinit.run.fit_identity import without_stamps
from lightning_distinit.run.metrics_file import MetricsFile, size_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_log = logging.getLogger("lightning_distinit")
_IN_FOLDERS = ("CSVLogger", "TensorBoardLogger")


def describe(trainer: "Trainer") -> dict[str, Any]:
    """Only rank 0's description is whole."""
    callbacks = _model_checkpoints(trainer)
    return {
        "cwd": str(Path.cwd()),
        "step": lightning_loggers.current_step(trainer),
        "loggers": [_describe_logger(logger) for logger in trainer.loggers if trainer.is_global_zero],
        "folders": {one.state_key: str(one.dirpath) for one in callbacks if one.dirpath},
    }


def names(trainer: "Trainer") -> list[str]:
    """The script's names for its logs and checkpoints. Other loggers would open a run if they were asked."""
    loggers = [one for one in trainer.loggers if lightning_loggers.kind_of(one) in _IN_FOLDERS]
    folders = [_place(str(one.save_dir), one.name, one.version) for one in loggers]
    folders += [f"{one.dirpath or ''}/{one.filename or ''}" for one in _model_checkpoints(trainer)]
    return [_without_version(folder) for folder in folders]


def reopen(undo: ExitStack, trainer: "Trainer", logs: dict[str, Any]) -> None:
    """A folder that differs by more than a time stamp or a version is the user's choice, and stays."""
    cwd = logs["cwd"]
    for logger, saved in zip(trainer.loggers, logs["loggers"], strict=False):
        if type(logger).__name__ != saved["class"]:
            continue
        kind = lightning_loggers.kind_of(logger)
        if kind in _IN_FOLDERS and "save_dir" in saved:
            _reopen_folder(undo, trainer, logger, saved, logs)
        elif saved["version"] is not None:
            is_reopened = kind is not None and lightning_loggers.reopen_run(logger, saved["version"])
            if trainer.is_global_zero and not is_reopened and _plain(logger.version) != saved["version"]:
                _log.warning(
                    "lightning-distinit: %s can't go on in its earlier log, %s. Give it an id or version that"
                    " is the same in every attempt, such as the value of SLURM_JOB_ID.",
                    saved["class"],
                    saved["version"],
                )
    for callback in _model_checkpoints(trainer):
        before = logs["folders"].get(callback.state_key)
        now = before and lightning_loggers.checkpoint_folder(trainer, callback)
        if now and _is_same_place(paths.absolute(before, cwd), now):
            callback.dirpath = _from_here(before, cwd)


def move_best_scores(trainer: "Trainer", checkpoint: dict[str, Any], logs: dict[str, Any]) -> None:
    """A ``ModelCheckpoint`` takes its scores back only if its folder is spelt as in the checkpoint."""

    def move(path: Any) -> Any:
        return path and _from_here(path, logs["cwd"])

    for callback in _model_checkpoints(trainer):
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        if state.get("dirpath") != callback.dirpath and move(state.get("dirpath")) == callback.dirpath:
            for name in state.keys() & {
                "dirpath",
                "best_model_path",
                "kth_best_model_path",
                "last_model_path",
            }:
                state[name] = move(state[name])
            state["best_k_models"] = {move(path): score for path, score in state["best_k_models"].items()}


def _describe_logger(logger: Any) -> dict[str, Any]:
    kind = lightning_loggers.kind_of(logger)
    saved = {"class": type(logger).__name__, "version": _plain(logger.version)}
    if kind in _IN_FOLDERS:
        saved |= {"save_dir": str(logger.save_dir), "name": str(logger.name)}
    if kind == "CSVLogger":
        logger.save()
        saved["rows"] = size_of(_metrics_path(logger))
    return saved


def _reopen_folder(
    undo: ExitStack, trainer: "Trainer", logger: Any, saved: dict[str, Any], logs: dict[str, Any]
) -> None:
    before = _from_here(saved["save_dir"], logs["cwd"]), saved["name"], saved["version"]
    if not _is_same_place(_place(*before), _place(logger.save_dir, logger.name, logger.version)):
        return
    lightning_loggers.reopen_folder(logger, *before)
    if "rows" in saved and trainer.is_global_zero:
        file = MetricsFile(_metrics_path(logger), saved["rows"], logs["step"])
        columns = file.rewind(lightning_loggers.rows_set_aside(logger))
        lightning_loggers.open_csv(undo, logger, columns, file.is_there)


def _place(save_dir: str, name: str | None, version: object) -> str:
    return f"{save_dir}/{name}/{version if isinstance(version, str) else 'version_0'}"


def _without_version(path: str) -> str:
    return re.sub(r"/version_\d+\b", "/version", path)


def _is_same_place(one: str | Path, other: str | Path) -> bool:
    return len({_without_version(without_stamps(paths.absolute(path))) for path in (one, other)}) == 1


def _from_here(path: str | Path, cwd: str) -> str:
    """Hydra can give each attempt another current folder."""
    return str(path) if cwd == str(Path.cwd()) else paths.absolute(path, cwd)


def _metrics_path(logger: Any) -> str:
    return f"{logger.log_dir}/metrics.csv"


def _plain(version: object) -> int | str | None:
    return version if version is None or type(version) is int else str(version)


def _model_checkpoints(trainer: "Trainer") -> list[Any]:
    kind = packages.package_of(type(trainer)).load("callbacks", "ModelCheckpoint")
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, kind)]
