"""DDPStrategy's behaviour survives, and ours is added once."""

import copy
import os
import pickle
import signal
import subprocess
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.accelerators import CPUAccelerator

from lightning_distinit import AffinityDDPStrategy, SlurmAutoEnv
from tests.launch.recordings import environment
from tests.support import internals
from tests.support.actions import mark, wait_for
from tests.support.forked import attempt, bare_ranks, slurm_ranks, succeed, values
from tests.support.jobs import SAMPLES, assert_one_job, records_in, train_command
from tests.support.model import Witness, fit, loader, make_trainer
from tests.support.processes import free_port

ALLOWED = sorted(os.sched_getaffinity(0))
NCCL = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_BLOCKING_WAIT")


def every_entry_point():
    model, trainer = Witness(), make_trainer(limit_val_batches=1.0, num_sanity_val_steps=0)
    trainer.fit(model, loader())
    group, cpus = dist.group.WORLD, os.sched_getaffinity(0)
    results = [trainer.validate(model, loader(), verbose=False), trainer.test(model, loader(), verbose=False)]
    predicted = torch.cat(trainer.predict(model, loader())).tolist()
    later = fit()
    return results, predicted, later, dist.group.WORLD is group and os.sched_getaffinity(0) == cpus


def test_every_entry_point_and_a_later_trainer_use_one_group():
    outcomes = succeed(every_entry_point, slurm_ranks(2, 1))
    results, predicted, later, is_unchanged = zip(*(outcome.value for outcome in outcomes), strict=True)
    assert results == ([[{"samples": SAMPLES}]] * 2,) * 3
    assert sorted(sample for part in predicted for sample in part) == list(range(SAMPLES))
    assert_one_job(later, 3)
    assert all(is_unchanged)
    assert [outcome.output.count("lightning-distinit: launcher") for outcome in outcomes] == [1, 0, 0]


def fit_around_a_destroy():
    fit()
    dist.destroy_process_group()
    return fit()


def fit_in_the_users_group():
    dist.init_process_group("gloo")
    return fit()


def fit_in_the_users_environment():
    return fit({"plugins": [TorchElasticEnvironment()], "devices": 2})


@pytest.mark.parametrize(
    "function", [fit_around_a_destroy, fit_in_the_users_group, fit_in_the_users_environment]
)
def test_what_the_user_manages_is_respected(function):
    assert_one_job(values(function, bare_ranks(2)), 2)


def fit_in_a_group_of_another_size():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    fit()


def test_a_group_that_is_not_the_launchs_is_refused():
    assert (
        "rank 0 of 1, but by the launch"
        in attempt(fit_in_a_group_of_another_size, bare_ranks(2)[:1])[0].error
    )


def fit_and_test():
    model, trainer = Witness(), make_trainer()
    trainer.fit(model, loader())
    trainer.test(model, loader())
    fit()
    return "RANK" in os.environ


def test_a_process_that_trains_alone_prints_one_table_and_keeps_no_exports():
    (outcome,) = succeed(fit_and_test, [{}])
    assert (outcome.output.count("lightning-distinit: launcher"), outcome.value) == (1, False)


def fit_on_a_port_chosen_late(port, by_subclass):
    chosen = type("Chosen", (SlurmAutoEnv,), {"main_port": port}) if by_subclass else SlurmAutoEnv
    model, trainer = Witness(), make_trainer(plugins=[chosen()])
    if not by_subclass:
        os.environ["MASTER_PORT"] = str(port)
    trainer.fit(model, loader())
    return int(model.record["variables"]["MASTER_PORT"])


@pytest.mark.parametrize("by_subclass", [False, True])
def test_a_port_from_a_subclass_or_set_after_the_trainer_is_used(by_subclass):
    port = free_port()
    assert values(fit_on_a_port_chosen_late, slurm_ranks(2), port, by_subclass) == [port] * 2


def fit_in_a_helper_process(folder):
    if fit()["rank"] == 0:
        subprocess.run(train_command(folder), check=True)


@pytest.mark.slow
def test_a_trainer_in_a_ranks_own_subprocess_is_a_job_of_its_own(tmp_path):
    first, _ = succeed(fit_in_a_helper_process, slurm_ranks(2), tmp_path)
    assert_one_job(records_in(tmp_path), 1)
    assert "was started by rank 0" in first.output


def test_forked_ranks(tmp_path):
    succeed(fit, [{}], {"devices": 2, "strategy": {"start_method": "fork"}}, tmp_path)
    assert_one_job(records_in(tmp_path), 2)


def environments():
    trainers = (
        make_trainer(plugin=False),
        make_trainer(plugins=[LightningEnvironment()]),
        make_trainer({"cluster_environment": LightningEnvironment()}, plugin=False),
    )
    return [type(copy.deepcopy(trainer.strategy).cluster_environment).__name__ for trainer in trainers]


def test_only_lightnings_own_guess_is_replaced():
    assert values(environments, [{}]) == [["AutoEnv", "LightningEnvironment", "LightningEnvironment"]]


def environment_of_the_strategy_alone():
    environment = pickle.loads(pickle.dumps(make_trainer(plugin=False).strategy.cluster_environment))
    kinds = (SLURMEnvironment, TorchElasticEnvironment, LightningEnvironment)
    return [kind for kind in kinds if isinstance(environment, kind)], environment.global_rank()


@pytest.mark.parametrize(
    ("name", "task", "kind"),
    [
        (None, 0, LightningEnvironment),
        ("torchrun", 1, TorchElasticEnvironment),
        ("mpich", 1, LightningEnvironment),
        ("jobname_bash", 1, SLURMEnvironment),
        ("sbatch_no_ntasks", 0, SLURMEnvironment),
    ],
)
def test_the_strategy_alone_has_a_slurm_environment_only_in_slurm(name, task, kind):
    env = environment(name, task) if name else {}
    assert values(environment_of_the_strategy_alone, [env]) == [([kind], task)]


class NumberingAccelerator(CPUAccelerator):
    @staticmethod
    def get_parallel_devices(devices):
        return list(range(devices))


class ChipStrategy(AffinityDDPStrategy):
    root_device = torch.device("cpu")


def fit_on_numbered_devices(count):
    model = Witness()
    trainer = Trainer(
        accelerator=NumberingAccelerator(),
        devices=count,
        strategy=ChipStrategy(),
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model, loader())
    return model.record, trainer.strategy.parallel_devices


@pytest.mark.parametrize("ranks", [[{}], bare_ranks(2)], ids=["alone", "launched"])
def test_devices_that_are_not_torchs_stay_as_they_are(ranks):
    records, devices = zip(*values(fit_on_numbered_devices, ranks, len(ranks)), strict=True)
    assert_one_job(records, len(ranks))
    assert list(devices) == [list(range(len(ranks)))] * len(ranks)


def seeded_weights(strategy):
    seed_everything(0)
    return fit({"strategy": strategy, "devices": 2, "plugin": False})["weights"]


def test_weights_equal_stocks_bit_for_bit():
    assert values(seeded_weights, bare_ranks(2), {}) == values(seeded_weights, bare_ranks(2), "ddp")


def fit_with_a_spare_layer():
    model = Witness()
    model.spare = torch.nn.Linear(1, 1)
    make_trainer({"find_unused_parameters": True, "process_group_backend": "gloo"}).fit(model, loader())
    return model.record


def test_ddps_arguments_reach_it():
    assert_one_job(values(fit_with_a_spare_layer, bare_ranks(2)), 2)


class Stall(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            wait_for("failed")

    def on_exception(self, *_):
        mark("failed")


@pytest.mark.slow
def test_the_timeout_bounds_a_collective():
    arguments = {
        "strategy": {"timeout": timedelta(seconds=4), "failure_guard": False},
        "callbacks": [Stall()],
    }
    assert "Timed out waiting 4000ms" in attempt(fit, bare_ranks(2), arguments)[0].error


class SignalWatcher(Callback):
    def on_train_start(self, trainer, model):
        self.handled = {s.name for s in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(s))}


def requeue_signals(arguments):
    watcher = SignalWatcher()
    fit({"plugins": [SlurmAutoEnv(**arguments)], "callbacks": [watcher]})
    return watcher.handled


@pytest.mark.parametrize(
    ("env", "arguments", "handled"),
    [
        ({}, {}, set()),
        ({"SLURM_JOB_ID": 1}, {}, {"SIGUSR1"}),
        ({"SLURM_JOB_ID": 1}, {"requeue_signal": signal.SIGUSR2}, {"SIGUSR2"}),
        ({"SLURM_JOB_ID": 1}, {"requeue_signal": "USR2"}, {"SIGUSR2"}),
        ({"SLURM_JOB_ID": 1}, {"auto_requeue": False}, set()),
        ({"SLURM_JOB_ID": 1}, {"auto_requeue": "False"}, set()),
    ],
)
def test_requeueing_is_on_in_slurm_jobs_only(env, arguments, handled):
    assert values(requeue_signals, [env], arguments) == [handled]


def nccl_settings():
    fit()
    return [os.environ.get(name) for name in NCCL]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [None, None]),
        ({NCCL[0]: 1}, ["1", None]),
        ({NCCL[1]: 1}, [None, "1"]),
        ({"NCCL_BLOCKING_WAIT": 1}, [None, None]),
    ],
)
def test_nccls_variables_stay_as_the_user_left_them(env, expected):
    assert values(nccl_settings, [env]) == [expected]


def fit_after_choosing_threads(count, is_before_import):
    torch.set_num_threads(count)
    if is_before_import:
        internals.note_thread_count_as_at_import()
    return [fit()["threads"], fit()["threads"]]


def test_threads_match_the_ranks_cores():
    arguments = {"strategy": {"affinity": [ALLOWED[:1], ALLOWED[-1:]]}}
    records = values(fit, bare_ranks(2), arguments)
    assert [(record["cpus"], record["threads"]) for record in records] == [
        (ALLOWED[:1], 1),
        (ALLOWED[-1:], 1),
    ]


@pytest.mark.parametrize("is_before_import", [False, True])
def test_the_users_thread_count_survives(is_before_import):
    count = os.cpu_count() + 1
    assert values(fit_after_choosing_threads, bare_ranks(2), count, is_before_import) == [[count, count]] * 2


def test_no_affinity_leaves_the_mask_alone():
    assert [r["cpus"] for r in values(fit, bare_ranks(2), {"strategy": {"affinity": None}})] == [ALLOWED] * 2


def test_one_ranks_wrong_cpu_stops_all():
    for outcome in attempt(fit, bare_ranks(2), {"strategy": {"affinity": [ALLOWED[:1], [9999]]}}):
        assert "9999" in outcome.error
