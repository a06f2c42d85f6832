"""``Device`` against a fake driver and sysfs, and streams off the GPU. tests/gpu has the real ones."""

import mmap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_distinit import Device, SideStream
from lightning_distinit.placement import device
from lightning_distinit.placement.discovery import discover
from tests.placement.machines import build
from tests.placement.test_discovery import A100, MI250X, add_device, sysfs_of
from tests.support.fake_cuda import Driver, in_thread
from tests.support.forked import values


def describe_gpus(sysfs):
    driver = Driver()
    driver.install()
    device.discover = partial(discover, sysfs=sysfs)
    assert SideStream("load").stream is None  # A CPU job leaves the GPUs alone.
    for index in (3, -1, "0"):
        with pytest.raises(ValueError, match=f"index={index!r} is not among the 3 that CUDA shows"):
            Device(index)
    with pytest.raises(ValueError, match="device='cuda:3' is not among the 3 GPUs"):
        SideStream("load", 3).synchronize()
    found = [vars(Device(index)) for index in range(3)]
    assert Device(0) == Device(0) != Device(1)
    assert not driver.contexts
    return found


def test_a_gpu_is_found_by_cudas_index(tmp_path):
    sysfs = sysfs_of(build(sockets=2, nodes=1, caches=1, cores=2, threads=1), tmp_path)
    add_device(sysfs, "fff0:05:00.0", A100, 1, "2-3")
    add_device(sysfs, "fff0:02:00.0", A100, -1)
    [(near, anywhere, unknown)] = values(describe_gpus, [{"CUDA_VISIBLE_DEVICES": "5,2,7"}], sysfs)
    identity = {"index": 0, "name": "GPU 5", "uuid": "GPU-uuid-5", "pci_id": "fff0:05:00.0"}
    assert near == identity | {"numa_node": 1, "cpus": {2, 3}}
    assert [(gpu["numa_node"], gpu["cpus"]) for gpu in (anywhere, unknown)] == [(None, {0, 1, 2, 3})] * 2


def describe_amd_gpus_in_old_torch(sysfs):
    Driver().install()
    torch.version.hip = "6.2"
    torch.cuda._get_device_properties = lambda index: SimpleNamespace(name="AMD Instinct", uuid=f"id-{index}")
    device.discover = partial(discover, sysfs=sysfs)
    assert Device(0).pci_id is None
    library = Path("libamdhip64.so.6")
    library.write_text("Mapping this file shows it as loaded.")
    with library.open() as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        return [(gpu.pci_id, gpu.cpus) for gpu in map(Device, range(2))]


def test_hip_says_where_an_amd_gpu_is_if_torch_does_not(tmp_path):
    sysfs = sysfs_of(build(sockets=2, nodes=1, caches=1, cores=2, threads=1), tmp_path)
    add_device(sysfs, "fff0:0c:00.0", MI250X, 1, "2-3")
    add_device(sysfs, "fff0:0d:00.0", MI250X, 0, "0-1")
    found = values(describe_amd_gpus_in_old_torch, [{"CUDA_VISIBLE_DEVICES": "12,13"}], sysfs)
    assert found == [[("fff0:0c:00.0", {2, 3}), ("fff0:0d:00.0", {0, 1})]]


def use_streams_in_other_threads():
    def use(stream):
        with stream:
            inside = torch.cuda.current_stream()
            stream.wait_stream()
        return inside == stream.stream, inside.device.index, torch.cuda.current_device()

    def choose_and_use():
        torch.cuda.set_device(5)
        return use(SideStream("load"))

    driver = Driver().install()
    return in_thread(lambda: use(SideStream("load", 3))), in_thread(choose_and_use), driver.contexts


def test_a_stream_in_another_thread_opens_no_other_gpu_and_leaves_the_threads_choice():
    found = values(use_streams_in_other_threads, [{"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}])
    assert found == [((True, 3, 0), (True, 5, 5), {3, 5})]


def test_no_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"Device\(0\) needs a GPU"):
        Device(0)
    with pytest.raises(ValueError, match="device='cuda' is not among"):
        SideStream("load", "cuda").synchronize()


@pytest.mark.parametrize("where", [None, "cpu", torch.device("meta")])
def test_code_for_streams_runs_on_the_cpu(where, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with SideStream("load", where) as load, SideStream("prefetch", where, shared=True) as prefetch:
        load.wait_stream()
        prefetch.wait_stream(load)
        batch = torch.ones(2)
        load.record(batch)
    load.join(batch)
    load.synchronize()
    assert load.stream is None
    with pytest.raises(KeyError), load:
        raise KeyError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([0], "name=0 is no name"), (["load", "gpu"], "device='gpu'"), (["load", -1], "device=-1")],
)
def test_a_bad_stream_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        SideStream(*arguments)
