"""Real groups of four ranks. A launch takes a while, so each checks many things."""

import gc
import os
import pickle
import re
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.data import DataLoader

import lightning_distinit as distinit
from lightning_distinit import Layout
from lightning_distinit.parallel.pickling import pickled
from tests.support.forked import bare_ranks, succeed, values
from tests.support.processes import ROOT

TIMEOUT = timedelta(seconds=47)


def connect(store="store"):
    rank, size = distinit.get_rank(), distinit.get_world_size()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=TIMEOUT
    )
    return rank


def disconnect():
    # torch 2.6 deadlocks if a gloo thread still needs the GIL to let go of the last collective's tensors.
    time.sleep(0.1)
    dist.destroy_process_group()


def members(group):
    return distinit.all_gather(dist.get_rank(), group)


def ask_in_a_worker(_):
    with pytest.raises(RuntimeError, match="Move it out of the DataLoader worker"):
        distinit.barrier()
    return distinit.get_rank(), Layout({"a": 2, "b": -1}).coordinate("a")


def send_objects():
    rank = connect()
    own = {"rank": rank, "text": "x" * 1000 * rank}
    everybodys = [{"rank": other, "text": "x" * 1000 * other} for other in range(4)]
    assert distinit.all_gather(own) == everybodys
    assert distinit.gather(own, dst=2) == (everybodys if rank == 2 else None)
    assert distinit.broadcast(own if rank == 3 else threading.Lock(), src=3) == everybodys[3]
    assert distinit.broadcast(None) is None
    sent = torch.full([2], rank)
    with torch.inference_mode(), torch.device("meta"):
        assert [tensor.tolist() for tensor in distinit.all_gather(sent)] == [[r, r] for r in range(4)]

    if rank == 3:
        time.sleep(0.2)
        Path("late").touch()
    distinit.barrier()
    assert Path("late").exists()

    odd = dist.new_group([1, 3])
    if rank % 2:
        assert (distinit.get_rank(odd), distinit.get_world_size(odd)) == (rank // 2, 2)
        assert distinit.broadcast(rank, src=1, group=odd) == 3
        assert distinit.gather(rank, dst=0, group=odd) == ([1, 3] if rank == 1 else None)
        with pytest.raises(
            ValueError, match=r"src=3 is not a rank of this group of 2\. Pass an integer from 0 to 1"
        ):
            distinit.broadcast(rank, src=3, group=odd)
        distinit.barrier(odd)
    else:
        for call in (distinit.get_rank, distinit.barrier, members):
            with pytest.raises(ValueError, match=f"Rank {rank} is not in this group"):
                call(odd)

    # One rank's mistake is an error on all, and leaves the group in step.
    for call in (distinit.all_gather, distinit.gather, lambda obj: distinit.broadcast(obj, 2)):
        with pytest.raises(TypeError, match=r"on rank 2: obj, a lock, can't be pickled"):
            call(threading.Lock() if rank == 2 else rank)
    with pytest.raises(ValueError, match=r"gather\(\) on rank 0: dst='1' is not a rank"):
        distinit.gather(rank, dst=1 if rank else "1")
    with pytest.raises(RuntimeError, match=r"broadcast\(src=0\) while others called broadcast\(src=3\)"):
        distinit.broadcast(rank, src=rank)
    with pytest.raises(RuntimeError, match=r"gather\(dst=0\) while others called all_gather\."):
        (distinit.gather if rank else distinit.all_gather)(rank)

    loader = DataLoader([0], num_workers=1, collate_fn=ask_in_a_worker, multiprocessing_context="fork")
    assert list(loader) == [(rank, rank // 2)]
    found = members(None)
    disconnect()
    assert distinit.get_rank() == rank
    with pytest.raises(RuntimeError, match="needs a process group"):
        distinit.barrier()
    return found


def test_objects_arrive_and_mistakes_are_errors_not_hangs():
    assert values(send_objects, bare_ranks(4)) == [[0, 1, 2, 3]] * 4


def use_layouts():
    early = Layout({"pipe": 2, "data": -1})
    rank = connect()
    dist.new_group([0, 1, 2])  # Now the ranks are in unequal numbers of groups.
    if rank % 2:  # Members make a group while the others go on.
        assert members(early.group("pipe")) == [1, 3]
    assert members(dist.new_group([0, 1, 2, 3])) == [0, 1, 2, 3]

    layout = Layout({"pipe": 2, "data": -1})
    if rank == 1:  # No other rank is needed.
        assert distinit.get_rank(layout.group("data")) == layout.mesh.get_local_rank("data") == 1
        assert Layout({"other": -1, "shape": 2}, rank=3).ranks("shape") == [2, 3]
    mesh = layout.mesh
    assert isinstance(mesh, DeviceMesh)
    assert layout.mesh is mesh
    assert (mesh.device_type, mesh.mesh_dim_names, mesh.mesh.tolist()) == (
        "cpu",
        ("pipe", "data"),
        [[0, 1], [2, 3]],
    )
    for name, other in (("pipe", "data"), ("data", "pipe")):
        group = layout.group(name)
        assert group is mesh.get_group(name) is mesh[name].get_group() is early.group(name)
        assert group is layout.orthogonal_group(other)
        assert (members(group), layout.name_of(group)) == (layout.ranks(name), name)
        assert group._get_backend(torch.device("cpu")).options._timeout == TIMEOUT
    assert layout.group("data", "pipe") is dist.group.WORLD
    assert layout.name_of(dist.group.WORLD) == "pipe+data"
    assert members(layout.orthogonal_group("pipe", "data")) == [rank]
    shards = distribute_tensor(torch.arange(4.0), mesh, [Replicate(), Shard(0)])
    assert (shards.to_local().numel(), shards.full_tensor().tolist()) == (2, [0, 1, 2, 3])
    assert pickle.loads(pickle.dumps(layout)).mesh == mesh

    nested = Layout({"data": -1, "expert": 1, "model": {"tensor": 2, "sequence": 2}})
    assert nested.group("sequence") is layout.group("data")
    for name in ("data", "expert", "model", "tensor", "sequence"):
        assert (members(nested.group(name)), nested.name_of(nested.group(name))) == (nested.ranks(name), name)
    assert nested.mesh["tensor", "sequence"].shape == (2, 2)
    assert Layout({"data": -1}).mesh.get_group() is dist.group.WORLD
    with pytest.raises(ValueError, match="has no name in"):
        layout.name_of(nested.group("expert"))
    with pytest.raises(ValueError, match=f"is for rank 0 of 8, but this process is rank {rank} of 4"):
        Layout({"data": -1}, world_size=8, rank=0).group("data")
    with pytest.raises(ValueError, match=r"Rank 0 has \{'a': 1, 'b': 4\}, but rank 3 has \{'a': 2, 'b': 2\}"):
        Layout({"a": 2 if rank == 3 else 1, "b": -1})

    old = layout.group("data")
    disconnect()
    connect("second store")
    assert layout.mesh is not mesh
    assert members(layout.group("data")) == members(layout.mesh.get_group("data")) == layout.ranks("data")
    with pytest.raises(ValueError, match="has been destroyed"):
        distinit.barrier(old)
    unused = weakref.ref(Layout({"one": 1, "all": -1}).group("one"))
    distinit.barrier()
    disconnect()
    gc.collect()
    assert unused() is None


def test_layouts_make_groups_and_a_mesh_and_warn_once_of_cyclic_ranks():
    ranks = [variables | {"NODE_RANK": rank % 2} for rank, variables in enumerate(bare_ranks(4))]
    outputs = [outcome.output for outcome in succeed(use_layouts, ranks)]
    assert [output.count("The innermost axis 'data' has 2 ranks") for output in outputs] == [1, 0, 0, 0]


def use_one_rank():
    connect()
    layout = Layout({"pipe": 1, "data": -1})
    found = [layout.name_of(layout.group(name)) for name in layout.mesh.mesh_dim_names]
    disconnect()
    return found


def test_a_layout_of_one_rank_has_all_its_names():
    assert values(use_one_rank, [{}]) == [["pipe", "data"]]


def test_torch_still_names_its_groups_where_we_step_in():
    assert "_process_group_name" in distributed_c10d._new_group_with_tag.__code__.co_names


class OnAGpu(torch.Tensor):
    is_cuda = True


def test_a_gpus_tensor_is_restored_by_our_own_loader():
    data = pickled({"loss": torch.ones(2).as_subclass(OnAGpu)})
    assert b"_on_own_device" in data
    assert pickle.loads(data)["loss"].tolist() == [1, 1]


@pytest.mark.parametrize("launcher", ["by hand", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_the_manuals_examples_run(start, tmp_path, launcher):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/parallel.md").read_text(), re.DOTALL)
    ending = "open(f'done {rank}', 'w').close()"
    (tmp_path / "manual.py").write_text("\n".join([*examples, ending]))
    job = start(
        4,
        launcher=bare_ranks(4) if launcher == "by hand" else launcher,
        torchrun=["--local-addr=127.0.0.1"],
        command=["manual.py"],
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert set(job.finish(120)) == {0}, job.output
    assert len(re.findall("4 ranks(?! on)", job.output)) == 1, job.output
    assert len(list(tmp_path.glob("done *"))) == 4
