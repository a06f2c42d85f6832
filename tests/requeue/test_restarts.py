"""A job that is stopped and restarted is one run. These tests only set Slurm's variables."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from inspect import signature
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.tuner import Tuner

from tests.requeue.project import (
    Model,
    Project,
    ask_to_requeue,
    check_one_run,
    noted,
    rows_of,
    run,
    run_undisturbed,
)
from tests.support.actions import ask_to_stop, kill
from tests.support.processes import ROOT, free_port
from tests.support.scripts import python

slow = pytest.mark.slow
STAMPED = "outputs/%Y-%m-%d/%H-%M-%S.%f"  # It differs between the ranks, too.
DONE, STOPPED = [0, 0], [143, 143]
FRESH = "was restarted, but this fit has no checkpoint"


@pytest.fixture
def attempt(start, tmp_path):
    """Runs a project as two tasks of a job, after this many restarts, and returns its output."""

    def attempt(project, restarts, statuses, **env):
        env = {"SLURM_JOB_ID": 77, "SLURM_SUBMIT_DIR": tmp_path, "MASTER_PORT": free_port(), **env}
        job = start(command=python(run, project), env=env | {"SLURM_RESTART_COUNT": restarts})
        ended = job.finish()
        assert ended == statuses if statuses else 0 not in ended, job.output
        return job.output

    return attempt


@pytest.fixture(scope="module")
def undisturbed(zygote, tmp_path_factory):
    return run_undisturbed(zygote, tmp_path_factory.mktemp("undisturbed"))


def retry_in_the_first_attempt(project):
    if os.environ["SLURM_RESTART_COUNT"] == "0":
        with suppress(ZeroDivisionError):
            trainer = project.new_trainer()
            trainer.loggers, trainer.callbacks = [], []
            trainer.fit_loop.run = lambda: 1 / 0
            project.fit(trainer)
    project.fit()


@pytest.mark.parametrize(
    "plan",
    [
        {"folder": STAMPED},
        pytest.param({}, marks=slow),
        pytest.param({"folder": STAMPED, "changes_folder": True}, marks=slow),
        pytest.param({"main": retry_in_the_first_attempt}, marks=slow),
        pytest.param({"arguments": {"ckpt_path": "hpc"}}, marks=slow),
    ],
    ids=["stamped folder", "fixed folder", "stamped current folder", "after a retry", "hpc"],
)
def test_a_requeued_job_has_one_log_and_its_best_score(attempt, tmp_path, undisturbed, plan):
    project = Project(at={5: ask_to_requeue, 11: ask_to_requeue}, **plan)
    outputs = [attempt(project, *one) for one in enumerate([STOPPED, STOPPED, DONE])]
    assert noted(tmp_path, "starts") == [0, 6, 12]
    assert check_one_run(tmp_path) == undisturbed
    assert len(list(tmp_path.rglob("slurm-77-fit*.ckpt"))) == 1
    assert FRESH not in "".join(outputs)


@pytest.mark.parametrize(("step", "first"), [(11, 9), pytest.param(13, 12, marks=slow)])
def test_a_killed_job_goes_on_from_its_newest_checkpoint(attempt, tmp_path, undisturbed, step, first):
    project = Project(at={1: ask_to_requeue, step: kill}, folder=STAMPED, every_n_steps=3)
    for one in enumerate([STOPPED, None, DONE]):
        attempt(project, *one)
    assert noted(tmp_path, "starts") == [0, 2, first]
    assert check_one_run(tmp_path) == undisturbed
    (discarded,) = tmp_path.rglob("discarded_metrics.csv")
    assert [int(row["step"]) for row in rows_of(discarded) if "loss" in row] == list(range(first, step))


@slow
@pytest.mark.parametrize(("ckpt_path", "first"), [("hpc", 6), (None, 0)])
def test_within_one_attempt_only_hpc_resumes(attempt, tmp_path, ckpt_path, first):
    project = Project(at={7: kill}, every_n_steps=3, arguments={"ckpt_path": ckpt_path})
    attempt(project, 0, None)
    attempt(project, 0, DONE, SLURM_STEP_ID=1)
    assert noted(tmp_path, "starts") == [0, first]
    assert len(list(tmp_path.rglob("metrics.csv"))) == (1 if first else 2)


def resume_if_preempted(project):
    path = Path("stop.ckpt")
    project.fit(rate=float(os.environ.get("RATE", 0.1)), ckpt_path=path if path.exists() else None)


PREEMPTED = Project(
    at={5: ask_to_stop}, main=resume_if_preempted, strategy={"preemption_checkpoint": "stop.ckpt"}
)


@slow
def test_a_preempted_job_has_one_log_outside_slurm_too(start, tmp_path, undisturbed):
    for statuses in (STOPPED, DONE):
        ranks = [{"RANK": rank, "LOCAL_RANK": rank} for rank in (0, 1)]
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        job = start(launcher=ranks, env=env, command=python(run, PREEMPTED))
        assert job.finish() == statuses, job.output
    assert check_one_run(tmp_path) == undisturbed


@slow
def test_another_experiment_that_resumes_is_warned_and_leaves_the_log_alone(attempt, tmp_path):
    attempt(PREEMPTED, 0, STOPPED)
    (log,) = tmp_path.rglob("metrics.csv")
    before = log.read_text()
    output = attempt(PREEMPTED, 0, DONE, SLURM_JOB_ID=78, RATE=0.2)
    assert output.count("rate was 0.1 and is 0.2") == 1
    assert log.read_text() == before


def start_from_the_best(project):
    best = project.fit().checkpoint_callback.best_model_path
    project.fit(ckpt_path=best)


@slow
def test_a_fit_that_only_starts_from_a_checkpoint_has_its_own_log(attempt, tmp_path):
    attempt(Project(main=start_from_the_best), 0, DONE)
    assert [len(rows_of(log)) for log in sorted(tmp_path.rglob("metrics.csv"))] == [36, 27]


def sweep(project, folder):
    """The trials differ only in their folders, and one that has ended is skipped."""
    for trial in (10, 11, 12):
        if not Path(f"done.{trial}").exists():
            trainer = project.fit(project.new_trainer(folder.format(trial)))
            Path(f"done.{trial}").touch()
            trainer.strategy.barrier()
            project.at = {5: ask_to_requeue}


def folds(project):
    """They share a folder, and differ only in their loggers' names."""
    for fold in range(3):
        if not Path(f"done.{fold}").exists():
            project.trainer = {"logger": CSVLogger("runs", name=f"fold{fold}")}
            trainer = project.fit()
            trainer.strategy.barrier()
            Path(f"done.{fold}").touch()
            project.at = {5: ask_to_requeue}


def fit_twice(project):
    project.fit()
    project.at = {5: ask_to_requeue}
    project.fit()


@slow
@pytest.mark.parametrize(
    ("main", "starts"),
    [
        (partial(sweep, folder="trial_{}"), [0, 0, 6, 0]),
        (partial(sweep, folder="until-2024-01-{}"), [0, 0, 6, 0]),
        (folds, [0, 0, 6, 0]),
        (fit_twice, [0, 0, 4, 6]),
    ],
    ids=["numbers", "dates", "names of loggers", "equal fits"],
)
def test_each_fit_of_a_job_resumes_its_own_checkpoint(attempt, tmp_path, main, starts):
    project = Project(main=main, folder=STAMPED)
    attempt(project, 0, STOPPED)
    output = attempt(project, 1, DONE)
    assert noted(tmp_path, "starts") == starts
    assert FRESH not in output
    assert output.count("only their order tells") == (main is fit_twice)


@slow
def test_steps_that_share_a_folder_keep_their_checkpoints_apart(attempt, tmp_path):
    first, second = Project(trainer={"max_epochs": 1}), Project(at={5: ask_to_requeue})
    for restarts, statuses in enumerate([STOPPED, DONE]):
        attempt(first, restarts, DONE)
        attempt(second, restarts, statuses)
    assert noted(tmp_path, "starts") == [0, 0, 0, 6]


def fit_in_two_stages(project):
    """The Tuner's search comes first. The second stage goes on in the log of the first."""
    trainer, model = project.new_trainer(), Model(project, 0.1, None)
    Tuner(trainer).lr_find(model, num_training=2, update_attr=False)
    for trainer.fit_loop.max_epochs in (2, 4):
        model.hparams.extra, model.has_begun = trainer.max_epochs, False
        trainer.fit(model)


@slow
def test_stages_that_share_a_log_keep_all_rows_and_the_tuner_gets_no_warning(attempt, tmp_path):
    project = Project(at={10: ask_to_requeue}, main=fit_in_two_stages)
    attempt(project, 0, STOPPED)
    output = attempt(project, 1, DONE)
    assert noted(tmp_path, "starts") == [0, 0, 8, 0, 4, 11]
    (log,) = tmp_path.rglob("metrics.csv")
    assert [int(row["step"]) for row in rows_of(log) if "loss" in row] == list(range(16))
    assert FRESH not in output


@slow
def test_a_stop_in_the_tuners_search_leaves_the_preemption_checkpoint_alone(attempt, tmp_path):
    (path := tmp_path / "stop.ckpt").write_bytes(b"from the last attempt")
    attempt(replace(PREEMPTED, at={0: ask_to_stop}, main=fit_in_two_stages), 0, STOPPED)
    assert path.read_bytes() == b"from the last attempt"


def fit_in_a_new_folder(project):
    project.fit(project.new_trainer(f"try-{os.environ['SLURM_RESTART_COUNT']}"))


@slow
def test_a_restarted_job_that_finds_nothing_says_so_and_names_what_there_is(attempt, tmp_path):
    project = Project(at={5: ask_to_requeue}, main=fit_in_a_new_folder)
    attempt(project, 0, STOPPED)
    output = attempt(project, 1, DONE)
    assert output.count(FRESH) == output.count("try-0/slurm-77-fit1.ckpt is from a fit with another") == 1
    assert noted(tmp_path, "starts") == [0, 0]


@slow
def test_a_checkpoint_that_another_job_has_overwritten_is_passed_over(attempt, tmp_path):
    project = Project(at={7: kill}, every_n_steps=3)
    attempt(project, 0, None)
    attempt(project, 0, DONE, SLURM_JOB_ID=78)
    ours, theirs = sorted(tmp_path.rglob("last.ckpt"))
    shutil.copy(theirs, ours)
    attempt(project, 1, DONE)
    assert noted(tmp_path, "starts") == [0, 0, 4]


def fit_with_an_object(project):
    """In the last attempt, the script has a checkpoint that is newer and further on than the job's own."""
    path = "further.ckpt" if Path("further.ckpt").exists() else None
    project.fit(extra=Fraction(1, 3), weights_only=False, ckpt_path=path)


@slow
@pytest.mark.skipif("weights_only" not in signature(Trainer.fit).parameters, reason="needs Lightning 2.6")
def test_weights_only_false_is_honoured(attempt, tmp_path):
    project = Project(at={5: ask_to_requeue, 9: ask_to_requeue}, main=fit_with_an_object)
    own = tmp_path / "runs/slurm-77-fit1.ckpt"
    attempt(project, 0, STOPPED)
    shutil.copy2(own, tmp_path / "first.ckpt")
    attempt(project, 1, STOPPED)
    shutil.copy(own, tmp_path / "further.ckpt")
    shutil.copy2(tmp_path / "first.ckpt", own)
    attempt(project, 2, DONE)
    assert noted(tmp_path, "starts") == [0, 6, 10]
    check_one_run(tmp_path)


def log_before_and_after(project):
    trainer = project.new_trainer()
    trainer.logger.log_hyperparams({"note": "as many Hydra projects do"})
    project.fit(trainer)
    trainer.logger.log_metrics({"final": 1}, step=16)
    trainer.logger.save()


@slow
def test_a_logger_that_the_script_has_used_goes_back_to_the_log_and_stays_there(
    attempt, tmp_path, undisturbed
):
    project = Project(at={5: ask_to_requeue}, main=log_before_and_after)
    attempt(project, 0, STOPPED)
    attempt(project, 1, DONE)
    (log,) = tmp_path.rglob("metrics.csv")
    assert rows_of(log) == [*undisturbed["rows"], {"final": "1", "step": "16"}]


class Hosted(Logger):
    """Like the logger of a service, which gives each start a new id."""

    name, version = "hosted", property(lambda _: f"run-{os.getpid()}")
    log_metrics = log_hyperparams = staticmethod(lambda *_, **__: None)


def fit_with_two_loggers(project):
    project.trainer = {"logger": [CSVLogger("runs", version=0), Hosted()]}
    project.fit()


@slow
def test_a_fixed_version_keeps_its_rows_and_an_unknown_logger_is_named(attempt, tmp_path, undisturbed):
    project = Project(at={5: ask_to_requeue}, main=fit_with_two_loggers)
    attempt(project, 0, STOPPED)
    assert attempt(project, 1, DONE).count("Hosted can't go on in its earlier log, run-") == 1
    assert check_one_run(tmp_path) == undisturbed


@pytest.mark.platforms
def test_tensorboard_goes_on_in_its_folder(attempt, tmp_path):
    project = Project(at={5: ask_to_requeue}, folder=STAMPED, logger="TensorBoardLogger")
    attempt(project, 0, STOPPED)
    attempt(project, 1, DONE)
    (version,) = tmp_path.rglob("version_*")
    assert len({path.parent for path in tmp_path.rglob("events.out.*")} | {version}) == 1
    assert noted(tmp_path, "ends") == [[1.0, str(version / "checkpoints/epoch=0-step=4.ckpt")]]


def test_an_unwritable_preemption_checkpoint_is_refused_at_the_start(attempt, tmp_path):
    (tmp_path / "file").touch()
    output = attempt(Project(strategy={"preemption_checkpoint": "file/a/stop.ckpt"}), 0, [1, 1])
    assert f"preemption_checkpoint='file/a/stop.ckpt' can't be written ({tmp_path}/file: Not a" in output
    assert noted(tmp_path, "starts") == []


@slow
def test_a_sharded_checkpoint_in_the_way_of_the_preemption_checkpoint_is_found_at_once(attempt, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "meta.pt").touch()
    output = attempt(Project(strategy={"preemption_checkpoint": "saved"}), 0, [1, 1])
    assert "preemption_checkpoint='saved' can't be written (it is a folder" in output
    assert noted(tmp_path, "starts") == []


@slow
def test_folders_that_only_a_requeue_needs_get_a_warning_each(attempt, tmp_path):
    (tmp_path / "file").touch()
    project = Project(trainer={"default_root_dir": "file/runs"})
    output = attempt(project, 0, DONE, SLURM_SUBMIT_DIR=tmp_path / "file")
    assert output.count("can't save a checkpoint when it is requeued") == 1
    assert output.count("checkpoints can't be listed in") == 1


@slow
def test_the_hydra_example_learns_with_ranks_that_lightning_starts(start, tmp_path):
    command = [ROOT / "examples/hydra_project/train.py", "trainer.devices=2", "trainer.accelerator=cpu"]
    job = start(launcher=[{}], command=command)
    assert job.finish(150) == [0], job.output
    (loss,) = re.findall(r"The best validation loss is ([\d.]+), in", job.output)
    assert float(loss) < 0.05  # A straight line reaches 0.17.
    assert len(list(tmp_path.rglob("metrics.csv"))) == 1
