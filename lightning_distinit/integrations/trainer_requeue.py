"""Makes a Trainer's run requeue itself under Slurm, and find its checkpoint again."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_distinit.compat import lightning_loops
from lightning_distinit.integrations import packages
from lightning_distinit.run import slurm
from lightning_distinit.run.requeue import Requeue
from lightning_distinit.run.run import REQUEUE, Run

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerRequeue:
    """The part of a Trainer's run that makes an interrupted job and its successor one job."""

    def __init__(self, run: Run, trainer: "Trainer") -> None:
        self._run, self._trainer = run, trainer

    def take_over(self) -> None:
        """Call before the run begins. It adds to the run's configuration."""
        run, trainer = self._run, self._trainer
        environment: Any = getattr(trainer.strategy, "cluster_environment", None)
        slurm_environment = packages.package_of(type(trainer)).environment("SLURMEnvironment")
        job = slurm.job_name()
        if not (job and isinstance(environment, slurm_environment) and environment.auto_requeue):
            return
        is_fit = trainer.state.fn == "fit"
        requeue = Requeue(run.session, job, str(trainer.default_root_dir)) if is_fit else None
        lightning_loops.take_over_resuming(run.undo, trainer, self._choose_checkpoint)
        signals = {int(environment.requeue_signal): REQUEUE} if environment.requeue_signal else {}
        run.config = replace(run.config, requeue=requeue, stop_signals={**run.config.stop_signals, **signals})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Every rank calls this, just before the strategy writes a checkpoint."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Call with the checkpoint that a fit starts from."""
        requeue, trainer = self._run.config.requeue, self._trainer
        if requeue and trainer.is_global_zero:
            requeue.warn_of_changes(checkpoint.get("hyper_parameters", {}), trainer.lightning_module.hparams)

    def _choose_checkpoint(self, requested: str | Path | None, hpc_path: str | None) -> str | Path | None:
        if self._run.agreement is None:  # Lightning requeues this job, and so its checkpoint counts.
            requested = hpc_path or requested
        requeue = self._run.config.requeue
        return requeue.choose(requested, self._step_of) if requeue else requested

    def _step_of(self, path: str | Path) -> int:
        if Path(path).is_dir():  # Shards. DeepSpeed's have no such file, and count as step 0.
            path = Path(path, "meta.pt")
            if not path.exists():
                return 0
        return int(self._trainer.strategy.checkpoint_io.load_checkpoint(path).get("global_step", 0))
