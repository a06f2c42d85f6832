"""The decisions behind a restart, without processes."""

import csv
import random
import threading
import time
from argparse import Namespace
from dataclasses import make_dataclass
from datetime import datetime
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lightning_distinit import session
from lightning_distinit.run import slurm
from lightning_distinit.run.fit_identity import FitIdentity, settings_of, without_stamps
from lightning_distinit.run.metrics_file import MetricsFile, size_of
from lightning_distinit.run.requeue import Requeue, Saved
from tests.requeue.project import rows_of

times = st.datetimes(datetime(2002, 1, 1), datetime(2099, 1, 1))
FORMATS = (
    "outputs/%Y-%m-%d/%H-%M-%S",
    "logs/train/runs/%Y-%m-%d_%H-%M-%S",
    "%Y%m%d-%H%M%S",
    "run_%y%m%d_%H%M",
    "%Y-%m-%dT%H:%M:%S.%f",
    "exp/%Y%m%d/%H%M%S/seed1",
    "outputs/%Y.%m.%d/%H.%M.%S",
)


@given(st.sampled_from(FORMATS), times, times)
def test_time_stamps_do_not_count(form, one, other):
    assert without_stamps(one.strftime(form)) == without_stamps(other.strftime(form))


@given(
    st.sampled_from(
        ["multirun/%Y-%m-%d/%H-%M-%S/{}", "trial_{}", "lr=0.0000{}", "{}/%Y%m%d", "%Y%m%d-fold{}"]
    ),
    times,
    st.lists(st.integers(0, 99_999), min_size=2, max_size=2, unique=True),
)
def test_the_numbers_of_trials_count(form, now, numbers):
    assert len({without_stamps(now.strftime(form).format(number)) for number in numbers}) == 2


def details(folder):
    return FitIdentity(["train.py"], folder, "Model", {}).details


@given(
    st.sampled_from([*FORMATS, "runs/%H-%M-%S", "%d-%m-%Y_%H%M", "runs/%s"]),
    *[st.datetimes(datetime(2026, 1, 1), datetime(2032, 1, 1))] * 2,
)
def test_a_time_of_day_is_not_among_the_details(form, one, other):
    assert details(one.strftime(form)) == details(other.strftime(form))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("seed=100001", "seed=100002"),
        ("3141592653", "3141592654"),
        ("2024-01-10", "2024-01-11"),
        ("64_32_16", "32_32_16"),
    ],
)
def test_long_numbers_and_dates_are_among_the_details(one, other):
    assert details(one) != details(other)


def test_settings_are_the_plain_leaves_even_of_a_config_with_gaps():
    config = OmegaConf.create({"lr": 0.1, "sizes": [1, 2], "gap": "???", "bad": "${none}", "same": "${lr}"})
    assert settings_of({"config": config, "net": object(), "name": None, "data": range(10**9)}) == {
        "config.lr": "0.1",
        "config.sizes.0": "1",
        "config.sizes.1": "2",
        "config.same": "0.1",
        "name": "None",
    }


def test_settings_include_those_in_dataclasses_and_namespaces_and_numpys_numbers():
    config = make_dataclass("Config", ["fold", "kind"])(np.int64(2), Enum("Kind", "WIDE").WIDE)
    assert settings_of({"config": config, "args": Namespace(lr=np.float32(0.5)), "class": type(config)}) == {
        "config.fold": "2",
        "config.kind": "Kind.WIDE",
        "args.lr": "0.5",
    }


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({name for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("seed", range(40))
def test_a_log_that_is_cut_anywhere_ends_with_each_row_once(tmp_path, seed):
    draw, path = random.Random(seed), tmp_path / "metrics.csv"
    whole = [{"tokens": "1", "step": "1000000"}]  # A script may log with steps of its own.
    for step in range(8):
        whole += [{name: str(draw.random()), "step": str(step)} for name in "abc" if draw.random() < 0.7]
    saved = draw.randrange(2, len(whole))
    step = int(whole[saved - 1]["step"])
    write_rows(path, whole[:saved])
    size = size_of(str(path))
    killed = draw.randrange(saved, len(whole) + 1)
    write_rows(path, whole[:killed])
    with path.open("a") as file:
        file.write("0.12" * draw.randrange(2))

    log = MetricsFile(str(path), size, step)
    assert set(log.rewind({})) == {name for row in whole[:killed] for name in row}
    again = whole[draw.choice([saved, saved - 1]) :]
    added = [row for row in again if not log.is_there(row.keys() - {"step"}, int(row["step"]))]
    assert rows_of(path) + added == whole
    discarded = tmp_path / "discarded_metrics.csv"
    assert rows_of(path) + (rows_of(discarded) if discarded.exists() else []) == whole[:killed]


@pytest.fixture
def job(monkeypatch, tmp_path):
    """Sets a job's variables, and what a stand-in for ``squeue`` answers."""
    squeue = tmp_path / "bin/squeue"
    squeue.parent.mkdir()
    squeue.write_text('#!/bin/sh\necho "$ANSWER"\n')
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(squeue.parent), prepend=":")

    def job(answer="", **variables):
        monkeypatch.setenv("ANSWER", str(answer))
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return job


@pytest.mark.parametrize(
    ("job_id", "answer", "for_scontrol", "shown"),
    [
        (10, "10_3", "10_3", "10_3"),
        (12, "10_3", "12", "10_3"),
        (12, "", "12", "10_3"),
        (99, "99", "99", "99"),
    ],
    ids=["the array's own id", "another task", "no squeue", "submitted by a task"],
)
def test_the_name_of_an_array_task(job, job_id, answer, for_scontrol, shown):
    job(answer, JOB_ID=job_id, ARRAY_JOB_ID=10, ARRAY_TASK_ID=3)
    assert (slurm.job_name(), slurm.display_name(slurm.job_name())) == (for_scontrol, shown)


def test_an_end_time_that_nobody_gives_is_not_passed_over_in_silence(job, caplog):
    job(JOB_ID=1)
    slurm.watch_time_limit(threading.Event(), pytest.fail)
    while not caplog.text:
        time.sleep(0.01)
    assert "can't stop ahead of its time limit" in caplog.text


def begin(folder, *texts, **settings):
    """A fit in a new process."""
    requeue = Requeue(session.Session(), "5", str(folder))
    requeue.begin(FitIdentity(["train.py"], str(folder), "Model", settings, texts))
    return SimpleNamespace(requeue=requeue, chosen=requeue.choose(None, lambda _: Saved(0, requeue.fit)))


@pytest.mark.parametrize("damage", ["", "[]", '{"fit": {"name": 1}}', "\xff"])
def test_with_a_damaged_record_the_job_still_finds_the_file_in_its_folder(job, tmp_path, damage):
    job(SUBMIT_DIR=tmp_path)
    begin(tmp_path)
    (tmp_path / "slurm-5-fit1.ckpt").touch()
    (record,) = tmp_path.glob(".distinit/*/*.json")
    record.write_text(damage, encoding="latin-1")
    job(RESTART_COUNT=1)
    assert begin(tmp_path).chosen == str(tmp_path / "slurm-5-fit1.ckpt")


def test_a_new_fit_does_not_take_the_file_of_one_that_has_resumed(job, tmp_path):
    job(SUBMIT_DIR=tmp_path)
    begin(tmp_path, rate="1")
    (tmp_path / "slurm-5-fit1.ckpt").touch()
    job(RESTART_COUNT=1)
    resumed = begin(tmp_path, rate="1")
    resumed.requeue.finish(10)
    assert resumed.chosen
    assert [begin(tmp_path, rate=rate).chosen for rate in "12"] == [None, None]


def test_steps_that_run_together_and_differ_in_a_long_seed_keep_their_own_checkpoints(
    job, tmp_path, monkeypatch
):
    job(SUBMIT_DIR=tmp_path)
    saved = {}
    for pid, seed in enumerate(["seed=100001", "seed=100002"]):
        with monkeypatch.context() as patches:
            patches.setattr("os.getpid", lambda pid=pid: pid)
            saved[seed] = begin(tmp_path, seed).requeue.path
        Path(saved[seed]).touch(exist_ok=False)
    job(RESTART_COUNT=1)
    assert {seed: begin(tmp_path, seed).chosen for seed in reversed(saved)} == saved


def test_a_fit_whose_folder_has_a_random_name_resumes_and_says_what_differs(job, tmp_path, caplog):
    job(SUBMIT_DIR=tmp_path)
    begin(tmp_path, "logs/brave-otter").requeue.add_checkpoint(tmp_path / "last.ckpt", 3)
    (tmp_path / "last.ckpt").touch()
    job(RESTART_COUNT=1)
    assert begin(tmp_path, "logs/calm-heron").chosen == str(tmp_path / "last.ckpt")
    assert "had 'logs/brave-otter' where this one has 'logs/calm-heron'" in caplog.text


@pytest.mark.parametrize("has_finished", [True, False], ids=["finished and skipped", "pruned"])
def test_a_fit_that_may_be_the_next_trial_does_not_resume_in_silence(job, tmp_path, caplog, has_finished):
    job(SUBMIT_DIR=tmp_path, RESTART_COUNT=int(not has_finished))
    first = begin(tmp_path).requeue
    first.add_checkpoint(tmp_path / "best.ckpt", 3)
    (tmp_path / "best.ckpt").touch()
    if has_finished:
        first.finish(10)
    job(RESTART_COUNT=1)
    assert begin(tmp_path).chosen == str(tmp_path / "best.ckpt")
    assert f"from an equal fit that has {'finished' if has_finished else 'raised'}" in caplog.text
