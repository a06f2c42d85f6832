"""Where a plain ``Trainer()`` runs: in a notebook, under the Tuner, and on Apple silicon.

``tests/differential`` compares the results of the ordinary cases with stock's.
"""

import gc
import multiprocessing
import os
import sys

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.accelerators import mps
from lightning.fabric.connector import _Connector
from lightning.fabric.utilities import device_parser
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_distinit import AffinityDDPStrategy, SlurmAutoEnv, fabric, session
from tests.support.forked import attempt, bare_ranks, succeed, values
from tests.support.jobs import assert_one_job, records_in
from tests.support.model import Witness, fit, make_trainer
from tests.trainer.notebook import pretend_to_be_a_notebook


def cells_with_one_and_two_devices(folder):
    pretend_to_be_a_notebook()
    before = fit()
    fit({"devices": 2}, folder)
    return before, fit({"plugin": False})


def test_a_notebook_goes_from_one_device_to_two_and_back(tmp_path):
    ((before, after),) = values(cells_with_one_and_two_devices, [{}], tmp_path)
    assert_one_job([before], 1)
    assert_one_job(records_in(tmp_path), 2)
    assert_one_job([after], 1)


def fit_twice_in_a_worker(folder):
    fit()
    gc.collect()  # Frees whatever still held the parent's group.
    fit({}, folder)


def fit_and_then_fork_a_worker(folder):
    before = fit()
    worker = multiprocessing.get_context("fork").Process(target=fit_twice_in_a_worker, args=(folder,))
    worker.start()
    worker.join(30)
    worker.kill()
    return worker.exitcode, before, fit()


@pytest.mark.slow
def test_a_process_that_has_trained_alone_can_fork_a_worker_that_trains(tmp_path):
    ((status, before, after),) = values(fit_and_then_fork_a_worker, [{}], tmp_path)
    assert status == 0
    for records in ([before], records_in(tmp_path), [after]):
        assert_one_job(records, 1)


def fabric_in_a_notebook(devices):
    pretend_to_be_a_notebook()
    one = Fabric(
        accelerator="cpu", strategy=fabric.AffinityDDPStrategy(), devices=devices, plugins=[SlurmAutoEnv()]
    )
    total, pid = one.launch(lambda one: (one.all_reduce(1, reduce_op="sum").item(), os.getpid()))
    return total, pid == os.getpid()


@pytest.mark.parametrize(("devices", "is_in_place"), [(1, True), (2, False)])
def test_fabric_in_a_notebook(devices, is_in_place):
    assert values(fabric_in_a_notebook, [{}], devices) == [(devices, is_in_place)]


class SmallMemory(Witness):
    """Above 20 samples, it runs out of memory when half of the backward pass is done."""

    batch_size, validation_step = 2, LightningModule.validation_step

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return DataLoader(range(400), batch_size=self.batch_size)

    def training_step(self, batch):
        hidden = self.first(batch.float().unsqueeze(1) / 400)
        if len(batch) > 20:
            hidden.register_hook(self.run_out)
        return self.layer(hidden).square().mean()

    def run_out(self, _):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


def find_and_train(strategy, mode):
    torch.manual_seed(0)
    model, trainer = (
        SmallMemory(),
        make_trainer(strategy, callbacks=[BatchSizeFinder(mode)], use_distributed_sampler=False),
    )
    model.on_train_end = lambda: None
    trainer.fit(model)
    return model.batch_size, trainer.global_step, [parameter.item() for parameter in model.parameters()]


@pytest.mark.parametrize("mode", ["power", pytest.param("binsearch", marks=pytest.mark.slow)])
def test_the_finder_recovers_from_running_out_of_memory_in_a_backward_pass(mode):
    (ours,), (stock,) = (values(find_and_train, [{}], strategy, mode) for strategy in ({}, "auto"))
    assert 16 <= ours[0] <= 20
    assert ours == stock


def scale_batch_size(strategy):
    make_trainer(devices=1)  # Where this is alone, it patches Lightning's check.
    Tuner(make_trainer(strategy)).scale_batch_size(SmallMemory())


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [(bare_ranks(2), {}), ([{}], {"start_method": "fork"}), ([{}], "ddp")],
    ids=["two ranks", "forked", "stock"],
)
def test_the_finder_is_still_refused_elsewhere(ranks, strategy):
    for outcome in attempt(scale_batch_size, ranks, strategy):
        assert "not supported with distributed strategies" in outcome.error


def patched_checks():
    def checks():
        return [
            _AcceleratorConnector.is_distributed,
            _Connector._lazy_init_strategy,
            device_parser._sanitize_gpu_ids,
        ]

    before = checks()
    make_trainer()
    changed = [now is not then for now, then in zip(checks(), before, strict=True)]
    session.current().close()
    return changed, checks() == before


@pytest.mark.parametrize(
    ("env", "changed"),
    [({}, [True, False, False]), (bare_ranks(2)[0], [False, True, True])],
    ids=["alone", "launched"],
)
def test_lightnings_checks_are_patched_only_where_needed_and_put_back(env, changed):
    assert values(patched_checks, [env]) == [(changed, True)]


def on_apple_silicon(kind, is_with_strategy, arguments):
    mps.MPSAccelerator.is_available = MPSAccelerator.is_available = staticmethod(lambda: True)
    if is_with_strategy:
        arguments["strategy"] = (AffinityDDPStrategy if kind is Trainer else fabric.AffinityDDPStrategy)()
    return kind(plugins=[SlurmAutoEnv()], **arguments).strategy.root_device.type


@pytest.mark.parametrize("kind", [Trainer, Fabric])
def test_the_readmes_advice_for_apple_silicon(kind):
    assert "not supported on the MPS" in attempt(on_apple_silicon, [{}], kind, True, {})[0].error
    assert values(on_apple_silicon, [{}], kind, False, {}) == ["mps"]
    assert values(on_apple_silicon, [{}], kind, True, {"accelerator": "cpu"}) == ["cpu"]


def fit_without_linuxs_calls():
    sys.platform = "darwin"
    for name in ("sched_getaffinity", "sched_setaffinity", "sched_getscheduler", "pidfd_open"):
        vars(os).pop(name, None)
    model = Witness()
    model.on_train_end = lambda: None
    make_trainer().fit(model, DataLoader(range(4)))
    return model.seen


def test_training_needs_none_of_linuxs_own_calls():
    (outcome,) = succeed(fit_without_linuxs_calls, [{}])
    assert sorted(outcome.value) == [0, 1, 2, 3]
