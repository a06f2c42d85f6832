"""What the fake CUDA assumes, checked on real GPUs. These tests have not yet been run on any."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_distinit as distinit
from tests.support.fake_cuda import in_thread
from tests.support.forked import slurm_ranks
from tests.support.model import fit
from tests.support.processes import free_port, run, run_together
from tests.support.scripts import python

pytestmark = pytest.mark.gpu
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="It needs two GPUs.")


def contexts():
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def copy_in_the_background():
    with distinit.SideStream("load") as load:
        batch = torch.ones(8).to("cuda", non_blocking=True)
    load.join(batch)
    distinit.barrier()
    return batch.device


def use_only_the_own_gpu(front_end):
    """Rank 0 takes cuda:1 and rank 1 cuda:0, which is the opposite of what NCCL would guess."""
    if front_end == "trainer":
        device = torch.device(fit({"accelerator": "cuda", "devices": [1, 0]})["device"])
    else:
        device = distinit.init().device
    assert device.index == 1 - dist.get_rank()
    dist.barrier()
    assert in_thread(copy_in_the_background) == device
    distinit.barrier(dist.new_group(backend="gloo"))
    distinit.shutdown(synchronize=True)
    assert contexts() == [device.index]


@needs_two
@pytest.mark.parametrize("front_end", ["trainer", "plain"])
def test_a_rank_opens_only_its_own_gpu(front_end):
    first, second = slurm_ranks(2)
    command = python(use_only_the_own_gpu, front_end)
    ranks = (
        [first | {"SLURM_LOCALID": 1}, second | {"SLURM_LOCALID": 0}]
        if front_end == "plain"
        else [first, second]
    )
    for finished in run_together([(command, rank) for rank in ranks], timeout=120):
        assert finished.status == 0, finished.output


def fit_on_one_device_after_another():
    devices = [fit({"accelerator": "cuda", "devices": [index]})["device"] for index in (0, 1)]
    assert [*devices, fit({"devices": 1})["device"]] == ["cuda:0", "cuda:1", "cpu"]


@needs_two
def test_a_lone_process_can_go_from_one_device_to_another():
    finished = run(python(fit_on_one_device_after_another), timeout=120)
    assert finished.status == 0, finished.output


def note_the_gpu():
    from accelerate import Accelerator

    accelerator = Accelerator()
    total = accelerator.reduce(torch.ones(1, device=accelerator.device)).item()
    Path(f"{total:g} on {accelerator.device}").touch()


def launch_from_a_notebook():
    from accelerate import notebook_launcher

    from lightning_distinit.accelerate import setup

    setup()
    notebook_launcher(note_the_gpu, num_processes=2, use_port=str(free_port()))


@needs_two
def test_notebook_launcher_works_after_setup(tmp_path):
    finished = run(python(launch_from_a_notebook), cwd=tmp_path, timeout=120)
    assert finished.status == 0, finished.output
    assert sorted(path.name for path in tmp_path.glob("2 on *")) == ["2 on cuda:0", "2 on cuda:1"]


def ask_hip():
    from lightning_distinit.gpu import hip

    for index in range(torch.cuda.device_count()):
        gpu = distinit.Device(index)
        assert hip.pci_id(index) == gpu.pci_id
        assert Path("/sys/bus/pci/devices", gpu.pci_id, "vendor").read_text() == "0x1002\n"


@pytest.mark.skipif(torch.version.hip is None, reason="It needs ROCm.")
def test_hip_names_an_amd_gpu_that_sysfs_knows():
    finished = run(python(ask_hip))
    assert finished.status == 0, finished.output
