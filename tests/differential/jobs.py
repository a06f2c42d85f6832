"""Ordinary jobs, and the table that says how each is launched and where ours may differ from stock.

To add a job, write a function that takes a ``Project``, and add it to ``JOBS``. If ours is meant to differ,
give the job a ``Difference``, and add a row with the same title to ``docs/differences.md``.
"""

import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from io import StringIO
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
import yaml
from lightning.fabric import Fabric
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch import distributed

from lightning_distinit import fabric as ours
from tests.differential.project import Classifier, Data, TwoOptimizers
from tests.support.forked import bare_ranks, slurm_ranks
from tests.support.processes import free_port
from tests.trainer.notebook import pretend_to_be_a_notebook

# How a job is launched: the variables of each process that is started.


def alone():
    return [{}]


def two_ranks():
    return bare_ranks(2)


def srun():
    job = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NNODES": 1}
    return slurm_ranks(2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), **job)


# The jobs.


def fit(project, **arguments):
    trainer = project.trainer(**arguments)
    trainer.fit(project.model, Data())
    return trainer.global_step, {name: value.item() for name, value in trainer.callback_metrics.items()}


def fit_test_predict(project):
    checkpoints = ModelCheckpoint("checkpoints", monitor="val_loss", save_top_k=2, save_last=True)
    trainer = project.trainer(callbacks=[checkpoints], max_epochs=3)
    trainer.fit(project.model, Data())
    tested = trainer.test(datamodule=Data(), ckpt_path="best")
    return checkpoints.best_model_path, tested, torch.cat(trainer.predict(project.model, Data())).tolist()


def every_default(project):
    """With the progress bar, and a compiled step that logs a number."""
    model, shown = project.model, []

    def training_step(batch):
        loss = model.loss(batch)
        model.log_dict({"loss": loss, "size": len(batch[0])}, prog_bar=True, on_epoch=True)
        return loss

    model.training_step = torch.compile(training_step, backend="eager")
    watch = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: shown.append(dict(trainer.progress_bar_metrics))
    )
    return fit(project, enable_progress_bar=True, callbacks=[watch]), shown


def loader_workers(project):
    project.trainer().fit(project.model, Data(workers=1))


def accumulation_and_clipping(project):
    return fit(project, accumulate_grad_batches=2, gradient_clip_val=0.5, val_check_interval=3)


def early_stopping(project):
    return fit(project, max_epochs=20, callbacks=[EarlyStopping("val_loss", min_delta=10, patience=2)])


def manual_optimization(project):
    project.model = TwoOptimizers()
    return fit(project)


def mixed_precision(project):
    return fit(project, precision="bf16-mixed")


def ddp_arguments(project):
    project.model.spare = torch.nn.Linear(1, 1)
    options = {"find_unused_parameters": True, "bucket_cap_mb": 1, "timeout": timedelta(minutes=2)}
    return fit(project, stock=DDPStrategy(**options), options=options)


def resuming(project):
    fit(project, callbacks=[ModelCheckpoint("first", "last")])
    project.model = Classifier()
    trainer = project.trainer(max_epochs=4, options={"exact_resume": False})
    trainer.fit(project.model, Data(), ckpt_path="first/last.ckpt")
    return trainer.global_step


def resuming_exactly(project):
    def train(epochs, path=None):
        seed_everything(0)
        model, saver = Classifier(), ModelCheckpoint(project.results / str(epochs), "last")
        project.trainer(max_epochs=epochs, logger=False, callbacks=[saver]).fit(model, Data(), ckpt_path=path)
        return [one.tolist() for one in model.parameters()]

    train(1)
    return train(2, project.results / "1/last.ckpt") == train(2)


def lightning_cli(project):
    from lightning.pytorch.cli import LightningCLI

    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "strategy": "ddp"}
    trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": ".", "version": 0}}
    if project.is_ours:
        trainer["strategy"] = {"class_path": "lightning_distinit.AffinityDDPStrategy"}
        trainer["plugins"] = [{"class_path": "lightning_distinit.SlurmAutoEnv"}]
    config = project.results / f"{os.getpid()}.yaml"
    config.write_text(yaml.safe_dump({"seed_everything": 1, "model": {"lr": 0.05}, "trainer": trainer}))
    sys.argv[1:] = ["fit", f"--config={config}", "--data.batch_size=5"]
    project.model = LightningCLI(Classifier, Data).model


def at_step_3(action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == 3 and action())


def raise_error():
    raise ValueError("a bad batch")


def every_rank_raises(project):
    fit(project, callbacks=[at_step_3(raise_error), OnExceptionCheckpoint(".")])


def exit_status(project):
    fit(project)
    sys.exit(3)


def one_device(project):
    return fit(project, devices=1)


# A Trainer without a strategy. DDP would replace its sampler, and sets the seed again at the start of a run.
PLAIN = {"stock": "auto", "devices": "auto", "use_distributed_sampler": False}


def plain_trainer(project):
    trainer = project.trainer(**PLAIN)
    seed_everything(0)
    trainer.fit(project.model, Data())
    return trainer.test(project.model, Data())


def plain_trainers_sampler(project):
    trainer = project.trainer("auto", devices="auto", logger=False, enable_checkpointing=False)
    trainer.fit(project.model, Data(shuffle=False))
    return type(trainer.train_dataloader.sampler).__name__


def batch_size_finder(project):
    trainer, data = project.trainer(**PLAIN), Data()
    found = Tuner(trainer).scale_batch_size(project.model, datamodule=data, max_trials=3)
    seed_everything(0)
    trainer.fit(project.model, data)
    return found, trainer.global_step


def lr_finder(project, **arguments):
    trainer, data = project.trainer(**arguments), Data()
    seed_everything(0)
    Tuner(trainer).lr_find(project.model, datamodule=data, num_training=20)
    seed_everything(0)
    trainer.fit(project.model, data)
    return project.model.hparams.lr


def lr_finder_on_one_device(project):
    return lr_finder(project, **PLAIN)


def notebook(project):
    pretend_to_be_a_notebook()
    return plain_trainer(project)


def notebook_with_two_devices(project):
    pretend_to_be_a_notebook()
    return fit(project, stock="auto")


def python_prompt(project):
    assert sys.flags.interactive
    return plain_trainer(project), fit(project, stock="auto")


def lightning_starts_the_ranks(project):
    return fit_test_predict(project)


def spawned_ranks(project):
    return fit(project, stock="ddp_spawn", options={"start_method": "spawn"})


def chdir(project):
    Path("run").mkdir(exist_ok=True)
    os.chdir("run")
    project.trainer(logger=False, enable_checkpointing=False).fit(project.model, Data())
    return Path.cwd().name


def chdir_under_a_launcher(project):
    Path("run").mkdir(exist_ok=True)
    os.chdir("run")
    return fit(project)


def fabric_loop(project):
    how = {"strategy": ours.AffinityDDPStrategy(), "plugins": [ours.SlurmAutoEnv()]}
    fabric = Fabric(accelerator="cpu", devices=2, **how if project.is_ours else {"strategy": "ddp"})
    fabric.launch()
    model, optimizer = fabric.setup(project.model.net, torch.optim.SGD(project.model.parameters(), 0.1))
    for points, labels in fabric.setup_dataloaders(Data().train_dataloader()):
        optimizer.zero_grad()
        fabric.backward(loss := torch.nn.functional.cross_entropy(model(points), labels))
        optimizer.step()
    fabric.save("last.ckpt", {"model": model, "optimizer": optimizer})
    return fabric.all_reduce(loss.detach()).item()


def devices_left_out(project):
    trainer = project.trainer("auto", devices="auto", logger=False, enable_checkpointing=False)
    trainer.fit(project.model, Data())
    return trainer.world_size


def cores(project):
    allowed = os.sched_getaffinity(0)
    fit(project)
    return "all" if os.sched_getaffinity(0) == allowed else "a share"


def log_messages(project):
    logging.basicConfig(stream=(stream := StringIO()), level=logging.INFO)
    fit(project)
    logging.getLogger("project").info("trained")
    return stream.getvalue().count("trained")


def variables(project):
    fit(project, enable_checkpointing=False)
    return os.environ.get("RANK")


def checkpoint_in_slurm(project):
    fit(project, callbacks=[ModelCheckpoint(".", "last")])
    return torch.load("last.ckpt").keys() >= {"data_position", "restart"}


def sigterm(project):
    stop = at_step_3(lambda: signal.raise_signal(signal.SIGTERM))
    fit(project, callbacks=[stop], logger=False, enable_checkpointing=False, max_epochs=1000)


def own_sigterm_handler(project):
    def install(trainer, _):
        signal.signal(signal.SIGTERM, lambda *_: setattr(trainer, "should_stop", True))

    stop = at_step_3(lambda: signal.raise_signal(signal.SIGTERM))
    return fit(project, callbacks=[LambdaCallback(on_train_start=install), stop]), str(
        signal.getsignal(signal.SIGTERM)
    )


def one_rank_raises(project):
    fail = at_step_3(lambda: os.environ["RANK"] == "1" and raise_error())
    fit(project, callbacks=[fail], logger=False, enable_checkpointing=False)


def requeue_signal(project):
    warn = at_step_3(lambda: signal.raise_signal(signal.SIGUSR1))
    with suppress(SystemExit):
        fit(project, callbacks=[warn], logger=False, enable_checkpointing=False, max_epochs=20)
    saved = [re.sub(r"\d+", "N", path.name) for path in Path().glob("*.ckpt")]
    distributed.barrier()
    for path in (*Path().glob("*.ckpt"), Path("scontrol.calls")):  # Their names and text hold the job's id.
        path.unlink(missing_ok=True)
    return saved


# The table.


@dataclass(frozen=True)
class Difference:
    """A row of ``docs/differences.md``, and each side's value of every aspect that may differ.

    The aspects are ``status``, ``returned``, ``raised`` and ``weights``, each a list by rank, and the path of
    each file. ``ANY`` stands for a value that isn't known.
    """

    row: str
    aspects: dict[str, tuple[object, object]]


@dataclass(frozen=True)
class Job:
    function: Callable
    launch: Callable = two_ranks
    status: int = 0
    """Of every process, unless the difference says otherwise."""
    difference: Difference | None = None
    python: tuple[str, ...] | None = None
    """Options for a new interpreter. With ``None``, the zygote starts the job."""
    marks: tuple = ()


SLOW = (pytest.mark.slow,)
TWO_CPUS = (pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs"),)
UNKNOWN = (ANY, ANY)
JOBS = {
    job.function.__name__: job
    for job in [
        Job(fit_test_predict),
        Job(every_default, marks=SLOW),
        Job(loader_workers, marks=SLOW),
        Job(accumulation_and_clipping, marks=SLOW),
        Job(early_stopping, marks=SLOW),
        Job(manual_optimization, marks=SLOW),
        Job(mixed_precision, marks=SLOW),
        Job(ddp_arguments, marks=SLOW),
        Job(resuming),
        Job(lightning_cli, marks=SLOW),
        Job(every_rank_raises, status=1),
        Job(exit_status, status=3, marks=SLOW),
        Job(one_device, alone, marks=SLOW),
        Job(plain_trainer, alone, marks=SLOW),
        Job(batch_size_finder, alone),
        Job(lr_finder, marks=SLOW),
        Job(lr_finder_on_one_device, alone, marks=SLOW),
        Job(notebook, alone),
        Job(notebook_with_two_devices, alone, marks=SLOW),
        Job(python_prompt, alone, python=("-i",), marks=SLOW),
        Job(lightning_starts_the_ranks, alone, marks=SLOW),
        Job(spawned_ranks, alone, python=(), marks=SLOW),
        Job(chdir_under_a_launcher, marks=SLOW),
        Job(fabric_loop, marks=SLOW),
        Job(own_sigterm_handler, marks=SLOW),
        Job(
            one_rank_raises,
            status=1,
            difference=Difference(
                "Failures", {"returned": ([None] * 2, [None]), "raised": UNKNOWN, "weights": UNKNOWN}
            ),
            marks=SLOW,
        ),
        Job(
            requeue_signal,
            srun,
            difference=Difference(
                "Requeueing",
                {"returned": ([["hpc_ckpt_N.ckpt"]] * 2, [["slurm-N-fitN.ckpt"]] * 2), "weights": UNKNOWN},
            ),
            marks=SLOW,
        ),
        Job(
            devices_left_out,
            difference=Difference("Sizes", {"returned": ([1, 1], [2, 2]), "weights": UNKNOWN}),
            marks=SLOW,
        ),
        Job(
            plain_trainers_sampler,
            alone,
            difference=Difference(
                "One device",
                {"returned": (["SequentialSampler"], ["DistributedSampler"]), "weights": UNKNOWN},
            ),
            marks=SLOW,
        ),
        Job(
            chdir,
            alone,
            difference=Difference(
                "`os.chdir`",
                {
                    "status": ([-signal.SIGKILL], [0]),
                    "returned": ([], ["run", "run"]),
                    "raised": ([], [None, None]),
                    "weights": ([], ANY),
                },
            ),
            python=(),
            marks=SLOW,
        ),
        Job(
            cores,
            difference=Difference("Cores and threads", {"returned": (["all"] * 2, ["a share"] * 2)}),
            marks=SLOW + TWO_CPUS,
        ),
        Job(log_messages, difference=Difference("Logs", {"returned": ([1, 1], [1, 0])}), marks=SLOW),
        Job(
            variables,
            srun,
            difference=Difference("Variables", {"returned": ([None] * 2, ["0", "1"])}),
            marks=SLOW,
        ),
        Job(
            checkpoint_in_slurm,
            srun,
            difference=Difference("Checkpoints", {"returned": ([False] * 2, [True] * 2)}),
            marks=SLOW,
        ),
        Job(
            resuming_exactly,
            difference=Difference("Resuming", {"returned": ([False] * 2, [True] * 2)}),
            marks=SLOW,
        ),
        Job(
            sigterm,
            difference=Difference(
                "SIGTERM", {"status": ([0, 0], [143, 143]), "raised": UNKNOWN, "weights": UNKNOWN}
            ),
        ),
    ]
}
