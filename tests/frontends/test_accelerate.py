"""``setup()``, around Accelerate's own start."""

import os
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support import internals
from tests.support.fake_cuda import Driver
from tests.support.forked import attempt, slurm_ranks, values
from tests.support.processes import free_port


def too_late():
    from accelerate import PartialState

    from lightning_distinit.accelerate import setup

    PartialState()
    setup()


def test_too_late():
    (outcome,) = attempt(too_late, [{}])
    assert outcome.error.startswith("LaunchError: setup() was called too late")


def state_first():
    from accelerate import Accelerator, PartialState

    from lightning_distinit.accelerate import setup

    info = setup(cpu=torch.cuda.is_available())
    PartialState()
    accelerator = Accelerator()
    assert setup() == info
    return accelerator.process_index, accelerator.num_processes, accelerator.distributed_type.value


def test_a_partial_state_before_the_accelerator_is_no_independent_copy():
    assert values(state_first, slurm_ranks(2)) == [(0, 2, "MULTI_CPU"), (1, 2, "MULTI_CPU")]


def test_a_lone_process_stays_as_it_was():
    assert values(state_first, [{}]) == [(0, 1, "NO")]


def own_timeout():
    from accelerate import Accelerator, InitProcessGroupKwargs

    from lightning_distinit.accelerate import setup

    setup(cpu=True)
    Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=3))])
    return internals.default_group_timeout(torch.device("cpu"))


def test_accelerates_own_arguments_for_the_group_still_count():
    assert values(own_timeout, slurm_ranks(2)) == [timedelta(hours=3)] * 2


def a_second_group():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from lightning_distinit.accelerate import setup

    info, sums = setup(cpu=True), []
    for _ in range(2):
        time.sleep(0.5 * info.is_main)
        accelerator = Accelerator()
        sums.append(accelerator.reduce(torch.ones(1)).item())
        time.sleep(0.1)  # Or torch 2.6 may join gloo's thread with the GIL that the thread still needs.
        accelerator.end_training()
        AcceleratorState._reset_state(reset_partial_state=True)
    return sums


def test_a_second_group_after_end_training():
    assert values(a_second_group, slurm_ranks(2)) == [[2, 2]] * 2


def note_the_place():
    from accelerate import Accelerator

    accelerator = Accelerator()
    Path(f"{accelerator.process_index} of {accelerator.num_processes}").touch()


def in_a_notebook():
    from accelerate import notebook_launcher

    from lightning_distinit.accelerate import setup

    setup()
    notebook_launcher(note_the_place, num_processes=2, use_port=str(free_port()))
    return sorted(path.name for path in Path().glob("* of *"))


def test_ranks_that_are_forked_after_setup_form_one_job():
    assert values(in_a_notebook, [{"CUDA_VISIBLE_DEVICES": ""}]) == [["0 of 2", "1 of 2"]]


def wait_on_the_only_gpu():
    from accelerate import PartialState

    from lightning_distinit.accelerate import setup

    Driver(True).install()
    rank, asked = setup().local_rank, []
    torch.distributed.barrier = lambda device_ids: asked.extend(device_ids)
    state = SimpleNamespace(num_processes=2, distributed_type="MULTI_GPU", local_process_index=rank)
    PartialState.wait_for_everyone(state)
    return asked, os.environ.get("ACCELERATE_TORCH_DEVICE")


def test_a_rank_that_sees_only_its_own_gpu_uses_that():
    ranks = [variables | {"CUDA_VISIBLE_DEVICES": rank} for rank, variables in enumerate(slurm_ranks(2))]
    assert values(wait_on_the_only_gpu, ranks) == [([0], None), ([0], "cuda:0")]


def note_the_gpu(driver):
    from accelerate import PartialState

    PartialState().wait_for_everyone()
    Path(f"rank {PartialState().process_index} on {sorted(driver.contexts)}").touch()


def in_a_notebook_with_gpus():
    from accelerate import PartialState, notebook_launcher

    from lightning_distinit.accelerate import setup

    driver = Driver().install()
    info = setup(l2_fetch_granularity=128)
    notebook_launcher(note_the_gpu, (driver,), num_processes=2, use_port=str(free_port()))
    assert driver.runtime_pid is None
    PartialState()  # The notebook goes on to train alone, and only now takes its GPU.
    assert setup() == info
    return sorted(path.name for path in Path().glob("rank *")), driver.limits


def test_setup_leaves_cuda_usable_in_ranks_that_are_forked_later():
    found = values(in_a_notebook_with_gpus, [{"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2,1,0"}])
    assert found == [(["rank 0 on [7]", "rank 1 on [6]"], {7: 128})]


def start_deepspeed():
    from accelerate import PartialState

    from lightning_distinit.accelerate import setup

    Driver().install()
    setup(failure_guard=False)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # As Accelerator(deepspeed_plugin=...) does.
    PartialState()


def test_deepspeed_is_refused_where_the_local_rank_is_not_the_gpus_index():
    ranks = [variables | {"CUDA_VISIBLE_DEVICES": rank} for rank, variables in enumerate(slurm_ranks(2))]
    first, second = attempt(start_deepspeed, ranks)
    assert first.error.startswith("ImportError: DeepSpeed is not available")  # It got as far as that.
    assert second.error.startswith("LaunchError: DeepSpeed takes the local rank")
    assert "--gpus-per-node" in second.error
