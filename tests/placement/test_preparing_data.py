"""The rank that prepares data has all its allowed CPUs for that long."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule

from lightning_distinit import fabric
from tests.support import internals
from tests.support.forked import bare_ranks, values
from tests.support.model import Witness, loader, make_trainer


def resources():
    return len(os.sched_getaffinity(0)), torch.get_num_threads()


def resources_of_pools():
    """This thread's CPUs and thread count, a forked worker's, and the CPUs of a thread and a new program."""
    with multiprocessing.get_context("fork").Pool(1) as pool, ThreadPoolExecutor(1) as threads:
        forked, (in_thread, _) = pool.apply(resources), threads.submit(resources).result()
    code = "import os; print(len(os.sched_getaffinity(0)))"
    return resources(), forked, in_thread, int(subprocess.check_output([sys.executable, "-S", "-c", code]))


WIDE, BOUND = ((2, 2), (2, 1), 2, 2), ((1, 1), (1, 1), 1, 1)
WIDE_WITH_USUAL_THREADS = ((2, 1), (2, 1), 2, 2)


def on_two_cores(function, cpus, *arguments):
    internals.pretend_to_be_alone()
    os.sched_setaffinity(0, cpus)
    torch.set_num_threads(2)
    internals.note_thread_count_as_at_import()
    return function(*arguments)


def fit_with_preparation(options):
    seen = []

    class Data(LightningDataModule):
        def prepare_data(self):
            seen.append(resources_of_pools())

        def train_dataloader(self):
            return loader()

    class Model(Witness):
        def prepare_data(self):
            seen.append(resources_of_pools())

        def on_train_start(self):
            seen.append(resources_of_pools())

    make_trainer(options).fit(Model(), Data())
    return seen


def test_prepare_data_of_the_data_module_and_the_module(two_cores):
    seen = values(on_two_cores, bare_ranks(2), fit_with_preparation, two_cores, {})
    assert seen == [[WIDE, WIDE, BOUND], [BOUND]]


def fit_on_one_core(cpus, affinity):
    internals.pretend_to_be_alone()
    os.sched_setaffinity(0, [cpus[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    return fit_with_preparation({"affinity": affinity})


def test_a_rank_that_the_launcher_bound_gets_the_others_cpus_but_the_users_choices_stay(two_cores):
    ranks = bare_ranks(2, OMP_NUM_THREADS=1)
    assert values(fit_on_one_core, ranks, two_cores, "exclusive")[0] == [WIDE_WITH_USUAL_THREADS] * 2 + [
        BOUND
    ]
    assert values(fit_on_one_core, ranks, two_cores, [[cpu] for cpu in two_cores])[0] == [BOUND] * 3


def blocks_of_fabric():
    own = Fabric(accelerator="cpu", strategy=fabric.AffinityDDPStrategy())
    own.launch()
    return own.rank_zero_first, lambda: own.rank_zero_first(local=True)


def blocks_of_accelerate():
    from accelerate import Accelerator

    from lightning_distinit.accelerate import setup

    setup(cpu=True)
    own = Accelerator()
    return own.main_process_first, own.local_main_process_first


def blocks_of_transformers():
    from lightning_distinit.accelerate import setup

    setup(cpu=True)
    from transformers import TrainingArguments

    own = TrainingArguments("output", use_cpu=True)
    return own.main_process_first, lambda: own.main_process_first(local=False)


def go_first(make_blocks):
    seen = []
    for block in make_blocks():
        with block():
            seen.append(resources_of_pools())
        seen.append(resources_of_pools())
    return seen


@pytest.mark.parametrize(
    "make_blocks",
    [
        blocks_of_fabric,
        blocks_of_accelerate,
        pytest.param(blocks_of_transformers, marks=pytest.mark.platforms),
    ],
)
def test_all_ranks_have_the_same_cpus_and_threads_where_one_goes_first(two_cores, make_blocks):
    seen = values(on_two_cores, bare_ranks(2), go_first, two_cores, make_blocks)
    assert seen == [[WIDE_WITH_USUAL_THREADS, BOUND] * 2] * 2


def raise_in_prepare_data():
    class Model(Witness):
        def prepare_data(self):
            raise ZeroDivisionError(*resources())

    with pytest.raises(Exception) as caught:  # Lightning's barrier may fail on the other rank.
        make_trainer({"failure_guard": False}).fit(Model(), loader())
    return caught.value.args, resources()


def test_the_binding_returns_after_an_exception(two_cores):
    assert values(on_two_cores, bare_ranks(2), raise_in_prepare_data, two_cores)[0] == ((2, 2), (1, 1))
