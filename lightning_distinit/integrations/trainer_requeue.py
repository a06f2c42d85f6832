"""Makes a Trainer's run requeue itself under Slurm, and a restarted fit go on as the same fit."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_distinit.compat import lightning_loops, lightning_resuming
from lightning_distinit.integrations import packages, sharded_checkpoints, trainer_logs
from lightning_distinit.run import paths, slurm
from lightning_distinit.run.fit_identity import FitIdentity, changes, settings_of
from lightning_distinit.run.requeue import Requeue, Saved
from lightning_distinit.run.run import REQUEUE, Run
from lightning_distinit.run.submitit import leave_requeue_to_submitit

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_KEY, _VERSION = "restart", 1


@dataclass(frozen=True)
class _Entry(Saved):
    """What a checkpoint says of the fit that wrote it."""

    model: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    logs: dict[str, Any] | None = None


@dataclass
class _Start:
    """What rank 0 decides for all ranks."""

    problem: str | None = None
    checkpoint: str | None = None
    """The job's own, in place of the one that the script has asked for."""
    requeue_path: str = ""
    logs: dict[str, Any] | None = None
    """Those to go on in."""


class TrainerRequeue:
    """The part of a Trainer's run that makes an interrupted job and its successor one job."""

    def __init__(self, run: Run, trainer: "Trainer") -> None:
        self._run, self._trainer = run, trainer
        self._resuming: lightning_resuming.Resuming | None = None
        self._identity: FitIdentity | None = None
        """Set in a fit that may be restarted."""
        self._logs: dict[str, Any] | None = None
        self._is_restarted_by_torchrun = False

    def take_over(self) -> None:
        """Call before the run begins. It adds to the run's configuration."""
        run, trainer = self._run, self._trainer
        if lightning_loops.is_tuning(trainer):  # Its weights must not replace those of the fit.
            run.config = replace(run.config, checkpoint=None)
        environment: Any = getattr(trainer.strategy, "cluster_environment", None)
        slurm_environment = packages.package_of(type(trainer)).environment("SLURMEnvironment")
        job = slurm.job_name()
        requeues = bool(job and isinstance(environment, slurm_environment) and environment.auto_requeue)
        self._resuming = lightning_resuming.take_over(run.undo, trainer, hides_hpc_files=requeues)
        if not (job and requeues):
            return
        is_fit = trainer.state.fn == "fit"
        requeue = Requeue(run.session, job, str(trainer.default_root_dir)) if is_fit else None
        signals = {int(environment.requeue_signal): REQUEUE} if environment.requeue_signal else {}
        run.config = replace(run.config, requeue=requeue, stop_signals={**run.config.stop_signals, **signals})
        if requeue:
            requeue.hand_over = leave_requeue_to_submitit(run)

    def on_group_made(self) -> None:
        """Choose the checkpoint and the logs. Lightning opens the loggers next, and loads only after that."""
        run, trainer, resuming = self._run, self._trainer, self._resuming
        requeue = run.config.requeue
        if resuming is None:
            return
        if run.agreement is None:  # Lightning requeues this job, and so its checkpoint counts.
            resuming.path = resuming.hpc_path or resuming.path
        if trainer.state.fn != "fit" or not (requeue or run.config.checkpoint or _torchrun("MAX_RESTARTS")):
            return
        if lightning_loops.is_tuning(trainer):  # A search starts afresh in every attempt.
            return
        self._identity = identity = self._identify()
        # torchrun counts restarts for each node, and only where it has seen a rank fail.
        self._is_restarted_by_torchrun = trainer.strategy.reduce_boolean_decision(
            _torchrun("RESTART_COUNT"), all=False
        )
        start = trainer.strategy.broadcast(
            self._decide(identity, resuming) if trainer.is_global_zero else None
        )
        assert start is not None
        if start.problem:
            raise ValueError(start.problem)
        resuming.path = start.checkpoint or resuming.path
        if requeue:
            requeue.path = start.requeue_path
            run.undo.callback(self._finish, requeue)
            if requeue.hand_over and not run.config.checkpoint:  # submitit's signal may follow a SIGTERM.
                run.config = replace(run.config, checkpoint=requeue.path)
        if start.logs:
            self._logs = start.logs
            trainer_logs.reopen(run.undo, trainer, start.logs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path) -> None:
        """Every rank calls this, just before the strategy writes a checkpoint."""
        run, identity, requeue = self._run, self._identity, self._run.config.requeue
        if identity is None or "lr_schedulers" not in checkpoint:  # No fit can resume from weights alone.
            return
        checkpoint[_KEY] = {
            "version": _VERSION,
            "fit": self._name_of(identity),
            "model": identity.model,
            "settings": dict(identity.settings),
            "logs": trainer_logs.describe(self._trainer),
        }
        if requeue and run.error is None:  # An exception may have come in the middle of a step.
            requeue.add_checkpoint(path, self._trainer.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Only the checkpoint that the run starts from counts: callbacks may load others later."""
        if logs := self._logs:
            self._logs = None
            trainer_logs.move_best_scores(self._trainer, checkpoint, logs)

    def _identify(self) -> FitIdentity:
        trainer, model = self._trainer, self._trainer.lightning_module
        data = {"datamodule": getattr(getattr(trainer, "datamodule", None), "hparams", {})}
        settings = settings_of(model.hparams) | settings_of(data)
        folder = paths.absolute(trainer.default_root_dir)
        whole = settings_of(model.hparams, mask=str) | settings_of(data, mask=str)
        texts = [f"{name}={whole[name]}" for name in sorted(whole) if whole[name] != settings.get(name)]
        texts += trainer_logs.names(trainer) if trainer.is_global_zero else []
        return FitIdentity(list(sys.argv), folder, type(model).__qualname__, settings, texts)

    def _name_of(self, identity: FitIdentity) -> str:
        requeue = self._run.config.requeue
        return (requeue and requeue.fit) or identity.key

    def _decide(self, identity: FitIdentity, resuming: lightning_resuming.Resuming) -> _Start:
        config, requested = self._run.config, resuming.path
        if config.checkpoint and (why := self._why_unwritable(config.checkpoint)):
            return _Start(
                f"preemption_checkpoint={str(config.checkpoint)!r} can't be written ({why}). Choose a path"
                " to which this job can write."
            )
        start, read = _Start(), cache(partial(self._read, resuming.load_options))
        if requeue := config.requeue:
            requeue.begin(identity, is_resume_asked=resuming.is_hpc)
            start.requeue_path, start.checkpoint = requeue.path, requeue.choose(requested, read)
            if why := self._why_unwritable(requeue.path):
                self._run.session.warn_once(
                    f"This job can't save a checkpoint when it is requeued ({why}). Give the Trainer a"
                    " default_root_dir to which it can write."
                )
        path = start.checkpoint or requested
        if path and (start.checkpoint or self._is_restart_from(path, identity, read)):
            start.logs = None if self._warn_of_changes(path, read(path), identity) else read(path).logs
        return start

    def _is_restart_from(self, path: Any, identity: FitIdentity, read: Callable[[Any], _Entry]) -> bool:
        """A checkpoint that a script only starts from, as in fine-tuning, is no reason to reopen a log."""
        config = self._run.config
        if config.checkpoint and paths.absolute(path) == paths.absolute(config.checkpoint):
            return True
        has_run_before = (config.requeue and config.requeue.has_run_before) or self._is_restarted_by_torchrun
        return has_run_before and read(path).fit == self._name_of(identity)

    def _warn_of_changes(self, path: str | Path, saved: _Entry, identity: FitIdentity) -> bool:
        """A sweep that has moved on would resume from another trial. Returns whether anything has changed."""
        changed = changes(saved.settings, identity.settings)
        if saved.model not in (identity.model, None):
            changed.insert(0, f"the model was {saved.model} and is {identity.model}")
        if changed:
            self._run.session.warn_once(
                f"The job resumes from {path}, but {', '.join(changed)}. If this is another experiment, give"
                " each its own default_root_dir and preemption_checkpoint."
            )
        return bool(changed)

    def _read(self, options: dict[str, Any], path: str | Path) -> _Entry:
        # Shards are a folder. DeepSpeed's has no such file, and counts as step 0.
        file = Path(path, "meta.pt") if Path(path).is_dir() else path
        try:
            checkpoint = self._trainer.strategy.checkpoint_io.load_checkpoint(file, **options)
        except Exception:  # If the fit starts from this file, every rank says what is wrong with it.
            return _Entry()
        step, ours = int(checkpoint.get("global_step", 0)), checkpoint.get(_KEY)
        if isinstance(ours, dict) and ours.get("version") == _VERSION:
            return _Entry(step, ours["fit"], ours["model"], ours["settings"], ours["logs"])
        return _Entry(step, "", settings=settings_of(checkpoint.get("hyper_parameters", {})))

    def _why_unwritable(self, path: str | Path) -> str | None:
        """A ``CheckpointIO`` of the user's own may store its files anywhere."""
        module = type(self._trainer.strategy.checkpoint_io).__module__
        if not module.startswith(("lightning", "pytorch_lightning")):
            return None
        if Path(path).is_dir() and not sharded_checkpoints.writes_folder(self._trainer.strategy):
            return "it is a folder, and must name a file"
        return paths.why_unwritable(path)

    def _finish(self, requeue: Requeue) -> None:
        if self._run.error is None:
            requeue.finish(self._trainer.global_step)


def _torchrun(name: str) -> bool:
    return os.environ.get(f"TORCHELASTIC_{name}", "0") != "0"
