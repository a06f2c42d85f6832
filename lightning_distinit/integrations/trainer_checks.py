"""Says at which points of a Trainer's run the ranks are compared, and in what."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning_distinit.compat import ddp_replicas, lightning_data, lightning_hooks, lightning_results
from lightning_distinit.consistency import loaders, settings, weights
from lightning_distinit.consistency.checker import Checker, skipping_on_error
from lightning_distinit.consistency.findings import TRAINING_DATA, Facts
from lightning_distinit.integrations.trainer_run import TrainerRun

_TRAINERS_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "max_epochs", "max_steps", "precision")
_DATA = {"train": "training", "sanity_check": "validation", "validate": "validation", "predict": "prediction"}


class TrainerChecks:
    """For one run. Each point lies just ahead of one of Lightning's own collectives."""

    def __init__(self, run: TrainerRun, checker: Checker) -> None:
        self._run, self._checker = run, checker
        self._trainer: Any = run.trainer
        self._is_fit = run.trainer.state.fn == "fit"
        self._loaded: dict[str, Any] = {}
        """Samples of the weights in the checkpoint that the run starts from."""
        self._first_step: int | None = None
        self._steps_to_check = 1
        self._loaders = Counter[str]()
        self._unaveraged_step: int | None = None
        self._has_stepped_alone = False
        lightning_results.before_epoch_reductions(run.undo, run.trainer, self._post_metrics)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the strategy doesn't need it.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._first_step is None and not lightning_hooks.running_hook(self._trainer):
            with skipping_on_error():
                self._loaded = weights.samples(checkpoint.get("state_dict", {}))

    def before_barrier(self, name: object = None, *_: object) -> None:
        if name != lightning_results.BARRIER_BEFORE_LOOP or self._first_step is not None:
            return
        self._first_step = self._trainer.global_step
        if self._is_fit:
            self._checker.post("start", {"start": self._start, "settings": self._settings})
        else:
            self._checker.post("start", {"checkpoint": self._checkpoint, "folders": self._folders})

    def on_dataloader(self, loader: object) -> None:
        trainer, stage = self._trainer, self._trainer.state.stage
        kind, facts = _DATA.get(stage, "test") if stage else "training", {}
        self._loaders[kind] += 1
        with skipping_on_error():
            shares = trainer.strategy.distributed_sampler_kwargs["num_replicas"]
            facts = loaders.of_loader(loader, f"the {kind} data", shares)
        if facts:
            self._post(f"{kind} loader {self._loaders[kind]}", data=lambda: facts)

    def on_train_batch_start(self, index: int) -> None:
        """After 1, 10, 100 and so on steps: most faults show at once, and some only after a warm-up.

        And ahead of the last batch, as no collective follows that, and rank 0 may leave with its store.
        """
        self.report()
        if self._first_step is None:  # A trial of the Tuner's.
            return
        trainer, step = self._trainer, self._trainer.global_step
        if step - self._first_step >= self._steps_to_check:
            self._steps_to_check *= 10
        elif not (
            (step + 1 == trainer.max_steps and index % trainer.accumulate_grad_batches == 0)
            or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs)
        ):
            return
        self._post_training_state(f"batch {index}", metrics=self._step_metrics, data=self._orders)

    def on_backward(self) -> None:
        """A step that follows a backward pass under ``no_sync()`` is local SGD."""
        is_averaging = ddp_replicas.is_averaging(self._trainer.strategy.model)
        if self._unaveraged_step is not None or not is_averaging:
            self._has_stepped_alone = self._is_local_sgd()
            self._unaveraged_step = None if is_averaging else self._trainer.global_step

    def before_decision(self) -> None:
        """``ModelCheckpoint`` and ``EarlyStopping`` have the ranks vote on what they monitor."""
        hook = lightning_hooks.running_hook(self._trainer)
        kinds = (lightning_hooks.callback_class(self._trainer, n) for n in ("Checkpoint", "EarlyStopping"))
        if not (hook and isinstance(hook.owner, tuple(kinds))):
            return
        metric = getattr(hook.owner, "monitor", None)
        if not isinstance(metric, str) or _ignores_logged_value(self._trainer, hook.owner):
            return
        name = f"{type(hook.owner).__name__}:{metric}"
        read = partial(lightning_results.latest_value, self._trainer, metric)
        self._post(f"{hook.name} {name}", monitored=lambda: {name: float(read())})

    def after_save(self) -> None:
        """Ranks that save in different hooks, or at different steps, are not compared."""
        if (
            self._is_fit
            and self._first_step is not None
            and (hook := lightning_hooks.running_hook(self._trainer))
        ):
            self.before_decision()
            self._post_training_state(f"save in {hook.name} of {type(hook.owner).__name__}")

    def on_evaluation_end(self) -> None:
        if self._is_fit:
            self.report()
        else:
            self.finish()

    def report(self) -> None:
        if not self._run.has_stopped:
            self._checker.report()

    def finish(self) -> None:
        self._checker.finish()

    def _post(self, point: str, **topics: Callable[[], Facts]) -> None:
        """Nothing may delay a stop, or keep its checkpoint from being requeued."""
        trainer = self._trainer
        if not self._run.has_stopped:
            self._checker.post(f"{trainer.current_epoch}/{trainer.global_step}/{point}", topics)

    def _post_training_state(self, point: str, **more: Callable[[], Facts]) -> None:
        rates = partial(settings.of_optimizers, self._trainer.optimizers, only=["lr"])
        self._post(point, settings=rates, folders=self._folders, weights=self._weights, **more)

    def _post_metrics(self, is_after_hooks: bool) -> None:
        names, point = {}, ""
        with skipping_on_error():
            point = f"{self._trainer.state.stage} {lightning_results.loader_index(self._trainer)}"
            names = lightning_results.synced_names(self._trainer, from_epoch_hooks=is_after_hooks)
        # With none, no collective follows, and rank 0 may have left with its store. Training keeps it here.
        if any(names.values()) or self._trainer.sanity_checking:
            self._post(f"metrics {point} {is_after_hooks}", metrics=lambda: names)

    def _step_metrics(self) -> Facts:
        """Those of the epoch may be logged in different batches on different ranks."""
        return {"on_step": lightning_results.synced_names(self._trainer)["on_step"]}

    def _start(self) -> Facts:
        trainer = self._trainer
        position = f"step {trainer.global_step} (epoch {trainer.current_epoch})"
        facts = {"position": position, "checkpoint": str(trainer.ckpt_path or "")}
        return facts | self._loaded_weights(weights.replicated(trainer.model))

    def _checkpoint(self) -> Facts:
        names = dict(self._trainer.lightning_module.named_parameters()) if self._loaded else {}
        loaded = self._loaded_weights(names)
        return loaded and loaded | {"path": str(self._trainer.ckpt_path)}

    def _loaded_weights(self, names: Iterable[str]) -> dict[str, str]:
        loaded, self._loaded = self._loaded, {}
        shared = [loaded[name].tobytes() for name in names if name in loaded]
        return {"weights": f"{zlib.crc32(b''.join(shared)):08x}"} if shared else {}

    def _orders(self) -> Facts:
        trainer = self._trainer
        if trainer.strategy.distributed_sampler_kwargs["num_replicas"] == 1:
            return {}
        given = lightning_data.loaders_of(trainer, lightning_data.TRAINING)
        return {
            name: one for loader in given for name, one in loaders.of_order(loader, TRAINING_DATA).items()
        }

    def _settings(self) -> Facts:
        trainer = self._trainer
        return {
            **settings.of_optimizers(trainer.optimizers),
            **settings.of_values({name: getattr(trainer, name) for name in _TRAINERS_SETTINGS}, "trainer"),
            **settings.of_values(trainer.lightning_module.hparams, "hparams"),
            **settings.of_values(getattr(trainer.datamodule, "hparams", {}), "datamodule.hparams"),
        }

    def _weights(self) -> Facts:
        return {} if self._is_local_sgd() else weights.fingerprints(weights.replicated(self._trainer.model))

    def _is_local_sgd(self) -> bool:
        return self._has_stepped_alone or self._unaveraged_step not in (None, self._trainer.global_step)

    def _folders(self) -> Facts:
        """Lightning writes from rank 0, or to rank 0's folder. Only other code fills another rank's."""
        trainer = self._trainer
        named = {"default_root_dir": trainer.default_root_dir}
        for logger in trainer.loggers:
            for kind, folder in lightning_results.folders_of(logger).items():
                named[f"the {kind} of {type(logger).__name__}"] = folder
        return {name: os.fspath(folder) for name, folder in named.items() if folder and _is_in_use(folder)}


def _ignores_logged_value(trainer: Any, callback: Any) -> bool:
    """A ``ModelCheckpoint`` may keep no best file, and a subclass may work out a value of its own."""
    is_stock = partial(lightning_hooks.inherits, trainer, callback, "ModelCheckpoint")
    return is_stock() and not (callback.save_top_k and is_stock("_monitor_candidates"))


def _is_in_use(folder: str) -> bool:
    """The working directory is only a default, and holds files whether or not the run has written any."""
    with suppress(OSError), os.scandir(folder) as entries:
        return not Path(folder).samefile(".") and any(entries)
    return False
