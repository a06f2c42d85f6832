"""Layouts, objects, ``Device`` and side streams with real CUDA, and NCCL ranks that share one GPU."""

import ctypes
import subprocess
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import lightning_distinit as distinit
from lightning_distinit import Device, SideStream
from tests.ending.job import nccl_on_one_gpu
from tests.support import internals
from tests.support.forked import bare_ranks
from tests.support.processes import run, run_together
from tests.support.scripts import python

pytestmark = pytest.mark.gpu


def use_layouts_and_objects(binding):
    gpu, timeout = torch.device("cuda:0"), timedelta(seconds=61)
    bound = gpu if binding == "bound" else None
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", timeout=timeout, device_id=bound)
    rank = distinit.get_rank()

    early = distinit.Layout({"pipe": 2, "data": -1}, world_size=4)
    if rank % 2:  # Its members make a group without the others.
        assert distinit.all_gather(rank, early.group("pipe")) == [1, 3]

    layout = distinit.Layout({"pipe": 2, "data": -1})
    assert dist.group.WORLD.bound_device_id == bound
    assert layout.mesh.device_type == "cuda"
    for name in ("pipe", "data"):
        group = layout.group(name)
        distinit.barrier(group)
        assert group is layout.mesh.get_group(name) and group.bound_device_id == bound
        assert group._get_backend(gpu).options._timeout == timeout
        assert distinit.broadcast(rank, 1, group) == layout.ranks(name)[1]
        assert distinit.gather(rank, 1, group) == (layout.ranks(name) if layout.coordinate(name) else None)
    shards = distribute_tensor(torch.arange(4.0, device=gpu), layout.mesh, [Replicate(), Shard(0)])
    assert shards.full_tensor().tolist() == [0, 1, 2, 3]

    found = distinit.all_gather({"gpu": torch.tensor(rank, device=gpu), "cpu": torch.tensor(rank)})
    assert [(one["gpu"].item(), one["gpu"].device, one["cpu"].is_cpu) for one in found] == [
        (other, gpu, True) for other in range(4)
    ]
    try:
        distinit.all_gather(threading.Lock() if rank == 1 else rank)
    except TypeError as error:
        print(error)
    distinit.barrier()
    dist.destroy_process_group()


def receive_a_cuda_tensor():
    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.ones(2, device="cuda")) if distinit.is_main() else None
    weight = distinit.broadcast(weight)
    assert type(weight) is torch.nn.Parameter and weight.tolist() == [1, 1]
    assert distinit.Layout({"data": -1}).mesh.device_type == "cpu"
    distinit.barrier()
    assert weight.is_cuda == torch.cuda.is_initialized() == distinit.is_main()
    dist.destroy_process_group()


def use_a_device_and_side_streams():
    assert SideStream("load").stream is None
    gpu = Device(0)
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(ctypes.c_size_t()), 5) != 0  # No context.
    assert gpu.uuid in subprocess.check_output(["nvidia-smi", "-L"], text=True), gpu
    assert gpu.pci_id == internals.pci_id_by_nvml(gpu.uuid) and gpu.name and gpu.cpus, gpu

    main, load, offload = torch.cuda.current_stream(), SideStream("load"), SideStream("offload", "cuda")
    assert load.stream is SideStream("load", 0).stream and load.stream != offload.stream
    assert SideStream("load", shared=True).stream is SideStream("offload", shared=True).stream
    assert load.stream.priority < main.priority

    cycles = 200_000_000  # About a tenth of a second, so that a missing wait shows.
    for value in (1, 2):  # The first round loads the kernels, which waits for the GPU.
        with load:
            assert torch.cuda.current_stream() == load.stream
            batch = torch.empty(1024, device="cuda")
            torch.cuda._sleep(cycles)
            batch.fill_(value)
        assert torch.cuda.current_stream() == main
        load.join(batch, torch.ones(1))
        doubled = batch * 2
        with offload:
            offload.wait_stream()
            torch.cuda._sleep(cycles)
            copy = doubled.to("cpu", non_blocking=True)
            offload.record(doubled)
        del doubled
        overwrites = torch.zeros(1024, device="cuda")
        offload.synchronize()
        assert copy.tolist() == [2 * value] * 1024
        assert not overwrites.any()


def together(function, ranks, *arguments):
    command = python(function, *arguments)
    commands = [(command, env | nccl_on_one_gpu(rank)) for rank, env in enumerate(bare_ranks(ranks))]
    results = run_together(commands, timeout=120)
    assert [finished.status for finished in results] == [0] * ranks, "\n".join(f.output for f in results)
    return results


@pytest.mark.parametrize("binding", ["bound", "unbound"])
def test_layouts_and_objects_over_nccl(binding):
    for finished in together(use_layouts_and_objects, 4, binding):
        assert "on rank 1: obj, a lock, can't be pickled" in finished.output


def test_receiving_a_cuda_tensor_opens_no_gpu():
    assert len(together(receive_a_cuda_tensor, 2)) == 2


def test_a_device_is_described_and_side_streams_keep_their_order():
    finished = run(python(use_a_device_and_side_streams), timeout=120)
    assert finished.status == 0, finished.output
