"""``Device`` against a fake driver and sysfs, and streams off the GPU. tests/gpu has the real ones."""

from functools import partial

import pytest
import torch

from lightning_distinit import Device, SideStream
from lightning_distinit.placement import device
from lightning_distinit.placement.discovery import discover
from tests.placement.machines import build
from tests.placement.test_discovery import A100, add_device, sysfs_of
from tests.support.fake_cuda import Driver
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
