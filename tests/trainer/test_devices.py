"""The choice of GPU and its L2 limit, with real ranks and a stand-in for CUDA and NCCL."""

import atexit
import os
import sys
import time
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

import lightning_distinit as distinit
from lightning_distinit import LaunchError, fabric
from lightning_distinit.integrations import sharding
from lightning_distinit.parallel import backends
from tests.support import internals
from tests.support.fake_cuda import Driver, choose, in_thread
from tests.support.forked import attempt, bare_ranks, slurm_ranks, succeed, values
from tests.support.model import make_trainer

ALL_8 = "0,1,2,3,4,5,6,7"
AT_128 = {"strategy": {"l2_fetch_granularity": 128}}


def seeing(*visible, **shared):
    ranks = slurm_ranks(len(visible), **shared)
    return [env | {"CUDA_VISIBLE_DEVICES": gpus} for env, gpus in zip(ranks, visible, strict=True)]


@pytest.mark.parametrize(
    ("visible", "arguments", "gpus", "indices"),
    [
        (["0,1", "0,1"], {}, [0, 1], [0, 1]),
        (["0", "1"], {}, [0, 1], [0, 0]),
        (["0", "1"], {"devices": 1}, [0, 1], [0, 0]),
        (["0,1", "2,3", "0,1", "2,3"], {}, [0, 2, 1, 3], [0, 0, 1, 1]),
        (["0,1,2,3"] * 2, {"devices": [3, 1]}, [3, 1], [3, 1]),
    ],
    ids=["all", "own", "own with devices=1", "closest", "listed"],
)
def test_each_rank_takes_its_own_gpu_and_sets_the_limit_there(visible, arguments, gpus, indices):
    found = values(choose, seeing(*visible), arguments | AT_128)
    assert [rank["gpu"] for rank in found] == gpus
    assert [rank["contexts"] for rank in found] == [[gpu] for gpu in gpus]
    assert [rank["device"] for rank in found] == [f"cuda:{index}" for index in indices]
    assert [rank["limits"] for rank in found] == [{gpu: 128} for gpu in gpus]


def test_a_rank_is_bound_before_its_context_is_made():
    cpus = sorted(os.sched_getaffinity(0))
    found = values(choose, seeing("0", "1"), {"strategy": {"affinity": [cpus[:1], cpus[-1:]]}})
    assert [rank["cpus_at_context"] for rank in found] == [cpus[:1], cpus[-1:]]


def test_two_ranks_on_one_gpu_are_both_told():
    for outcome in attempt(choose, seeing("1", "1")):
        assert "rank 0 and rank 1 would use the same GPU (uuid-1" in outcome.error
        assert "--gpus-per-node" in outcome.error


def test_sharing_a_gpu_works_where_the_backend_allows_it():
    first, _ = succeed(choose, seeing("1", "1"), {"strategy": {"process_group_backend": "gloo"}})
    assert "rank 1: Several ranks share one GPU" in first.output
    apart = [env | {"NCCL_HOSTID": rank} for rank, env in enumerate(seeing("1", "1"))]
    assert "share one GPU" not in succeed(choose, apart)[0].output


@pytest.mark.parametrize("devices", [1, 4])
def test_a_count_of_gpus_is_checked_even_when_it_is_all_of_them(devices):
    (outcome,) = attempt(choose, seeing("0,1,2,3", "0,1,2,3")[:1], {"devices": devices})
    assert f"devices={devices}, but slurm started 2 ranks" in outcome.error


@pytest.mark.parametrize(
    ("environments", "has_hint"), [(seeing("0", "1"), True), ([{"CUDA_VISIBLE_DEVICES": "0"}], False)]
)
def test_more_devices_than_a_rank_sees_get_a_hint_only_under_a_launcher(environments, has_hint):
    for outcome in attempt(choose, environments, {"devices": 2}):
        assert "You requested gpu: [0, 1]" in outcome.error
        assert ("as --gpus-per-task does. Leave devices out" in outcome.error) == has_hint


def test_idle_gpus_get_one_warning():
    outputs = "".join(outcome.output for outcome in succeed(choose, seeing("0,1,2,3", "0,1,2,3")))
    assert outputs.count("Only 2 of a node's 4 GPUs are in use") == 1


@pytest.mark.parametrize(("size", "limits"), [(32, {0: 32}), (None, {}), ("auto", {})])
def test_the_limit_can_be_chosen_or_left_alone(size, limits):
    (found,) = values(choose, [{"CUDA_VISIBLE_DEVICES": 0}], {"strategy": {"l2_fetch_granularity": size}})
    assert found["limits"] == limits


def test_a_limit_that_does_not_take_gets_one_warning():
    outputs = "".join(outcome.output for outcome in succeed(choose, seeing("0", "1"), AT_128, False))
    assert outputs.count("l2_fetch_granularity=128 had no effect (the driver kept 64)") == 1
    assert "L2 fetch 64 B" in outputs


@pytest.mark.parametrize(
    ("visible", "text", "is_explained"),
    [
        (["0", "1"], "NCCL error in: x", True),
        (["0,1"] * 2, "NCCL error in: x", False),
        (["0", "1"], "oops", False),
    ],
)
def test_nccl_errors_name_gpu_bind_where_slurm_hid_the_peers(visible, text, is_explained):
    for outcome in attempt(choose, seeing(*visible), {}, True, RuntimeError(text)):
        assert outcome.error.startswith(f"RuntimeError: {text}")
        assert ("--gpu-bind=none" in outcome.error) == is_explained


def test_a_ray_worker_takes_the_gpu_that_ray_names():
    ranks = bare_ranks(2, RAY_JOB_ID="01000000", CUDA_VISIBLE_DEVICES="2,3")
    named = [env | {"ACCELERATE_TORCH_DEVICE": f"cuda:{1 - env['RANK']}"} for env in ranks]
    assert [(rank["device"], rank["gpu"]) for rank in values(choose, named)] == [("cuda:1", 3), ("cuda:0", 2)]


def start_trainer(**arguments):
    strategy = make_trainer(**{"accelerator": "cuda", **arguments}).strategy
    strategy.setup_environment()
    strategy.barrier()
    return strategy.root_device


def start_fabric():
    launched = Fabric(accelerator="cuda", strategy=fabric.AffinityDDPStrategy())
    launched.launch()
    launched.barrier()
    return launched.device


def start_accelerate():
    from accelerate import PartialState

    from lightning_distinit.accelerate import setup

    setup()
    PartialState().wait_for_everyone()
    return PartialState().device


def start_plain():
    return distinit.init().device


def work_in_the_background(layout):
    distinit.barrier()
    distinit.barrier(layout.group("own"))
    distinit.barrier(layout.group("all"))
    with distinit.SideStream("load") as load:
        load.wait_stream()
    load.join()
    return {backends.message_device(None), load.stream.device}


def use_the_gpu_in_every_way(start):
    driver = Driver().install()
    device = start()
    dist.barrier()
    assert start() == device
    layout = distinit.Layout({"all": -1, "own": 1}, world_size=dist.get_world_size())
    assert in_thread(lambda: work_in_the_background(layout)) == {device}
    distinit.shutdown(synchronize=True)
    assert not dist.is_initialized() and not driver.nccl.variables
    assert not [name for name in os.environ if name.startswith("TORCH_NCCL_")]
    return driver.visible[device.index], driver.contexts, driver.nccl.device_ids


@pytest.mark.parametrize("start", [start_trainer, start_fabric, start_accelerate, start_plain])
@pytest.mark.parametrize(
    ("visible", "gpus"),
    [
        # No rank but the first has its GPU at its local rank, or where NCCL would guess.
        pytest.param(["0,1,2,3", "4,5,6,7", "0,1,2,3"], [0, 4, 1], id="closest"),
        pytest.param([ALL_8] * 8, range(8), id="all", marks=pytest.mark.slow),
    ],
)
def test_a_rank_touches_only_its_own_gpu(start, visible, gpus):
    found = values(use_the_gpu_in_every_way, seeing(*visible), start)
    assert [rank[:2] for rank in found] == [(gpu, {gpu}) for gpu in gpus]
    if start in (start_accelerate, start_plain):
        assert [rank[2] for rank in found] == [[None]] * len(visible)


def make_the_group_as_stock_and_then_as_ours():
    driver, handlers = Driver().install(), []
    atexit.register, atexit.unregister = handlers.append, lambda one: one in handlers and handlers.remove(one)
    start_trainer(devices=[5, 3], strategy="ddp", plugin=False)
    (lightnings,) = [one for one in handlers if one.__module__.startswith("lightning.")]
    dist.destroy_process_group()
    handlers.clear()
    start_trainer(devices=[5, 3])
    assert handlers and lightnings not in handlers  # It would destroy the group with no deadline.
    return driver.nccl.device_ids, driver.contexts


def test_device_id_is_passed_if_the_installed_lightning_passes_it():
    ranks = seeing(ALL_8, ALL_8, SLURM_NTASKS=2, SLURM_NTASKS_PER_NODE=2, MASTER_ADDR="127.0.0.1")
    found = values(make_the_group_as_stock_and_then_as_ours, ranks)
    for gpu, ((stock, ours), contexts) in zip([5, 3], found, strict=True):
        assert (ours, contexts) == (stock, {gpu})


def start_on_one_device_after_another():
    driver = Driver().install()
    devices = [start_trainer(devices=[index]) for index in (2, 7)]
    assert in_thread(lambda: distinit.SideStream("load").stream.device) == devices[-1]
    devices.append(start_trainer(accelerator="cpu", devices=1))
    return list(map(str, devices)), driver.contexts, dist.get_backend()


def test_a_lone_process_can_go_from_one_device_to_another():
    found = values(start_on_one_device_after_another, [{"CUDA_VISIBLE_DEVICES": ALL_8}])
    assert found == [(["cuda:2", "cuda:7", "cpu"], {2, 7}, "gloo")]


def fork_ranks_twice():
    def report(launched):
        launched.barrier()
        assert driver.contexts == {[6, 4][launched.local_rank]}
        return driver.gpu

    driver = Driver().install()
    strategies = [fabric.AffinityDDPStrategy(start_method="fork") for _ in range(2)]
    return [Fabric(accelerator="cuda", devices=[6, 4], strategy=one).launch(report) for one in strategies]


def test_the_parent_of_forked_ranks_leaves_cuda_usable():
    assert values(fork_ranks_twice, [{"CUDA_VISIBLE_DEVICES": ALL_8}]) == [[6, 6]]


def fail_under_a_stock_environment():
    choose({"plugin": False, "plugins": [SLURMEnvironment()], "devices": 2}, True, RuntimeError("NCCL error"))


def test_no_gpu_is_called_hidden_that_a_rank_sees_but_may_not_take():
    ranks = seeing(ALL_8, ALL_8, SLURM_NTASKS=2, SLURM_NTASKS_PER_NODE=2, MASTER_ADDR="127.0.0.1")
    errors = [outcome.error for outcome in attempt(fail_under_a_stock_environment, ranks)]
    assert errors == ["RuntimeError: NCCL error"] * 2


def leave_while_rank_0_works_on(backend):
    Driver().install()
    distinit.init(backend)
    internals.set_seconds_to_destroy_the_group(1)
    if dist.get_rank():
        dist.destroy_process_group = lambda: time.sleep(60)  # NCCL's waits for rank 0.
    distinit.shutdown()


@pytest.mark.parametrize(("backend", "warns"), [("nccl", False), ("gloo", True)])
def test_a_destroy_that_waits_for_a_busy_peer_is_no_fault(backend, warns):
    _, second = succeed(leave_while_rank_0_works_on, seeing(ALL_8, ALL_8), backend)
    assert ("was not destroyed" in second.output) == warns


def deepspeed_strategy():
    import_module(DeepSpeedStrategy.__module__)._DEEPSPEED_AVAILABLE = True
    import_module(DeepSpeedStrategy.__module__)._DEEPSPEED_GREATER_EQUAL_0_16 = True
    return type("Ours", (distinit.AffinityMixin, DeepSpeedStrategy), {})()


def start_sharded_strategies():
    """The error of each, or else the size of the group that it has made."""
    driver, found = Driver().install(), []
    sys.modules["deepspeed"] = Mock(init_distributed=lambda backend, **_: dist.init_process_group(backend))
    hybrid = {"sharding_strategy": "HYBRID_SHARD", "auto_wrap_policy": {torch.nn.Linear}}
    for make, strategy in [
        (Trainer, deepspeed_strategy()),
        (Trainer, distinit.AffinityFSDPStrategy(**hybrid)),
        (Fabric, fabric.AffinityFSDPStrategy(**hybrid)),
    ]:
        try:
            make(accelerator="cuda", strategy=strategy).strategy.setup_environment()
            found.append(dist.get_world_size())
        except LaunchError as error:
            assert not driver.contexts - {driver.gpu} and not dist.is_initialized()
            found.append(str(error))
    return found


def test_sharded_strategies_are_refused_on_all_ranks_where_each_sees_one_gpu():
    for deepspeed, *hybrids in values(start_sharded_strategies, seeing("0", "1")):
        assert "rank 1 on" in deepspeed and "would use cuda:1, but this rank's GPU is cuda:0" in deepspeed
        assert all("nor average the gradients" in error and "device_mesh" in error for error in hybrids)
        assert all("--gpus-per-node" in error for error in (deepspeed, *hybrids))


def test_sharded_strategies_start_where_ranks_see_the_nodes_gpus():
    assert values(start_sharded_strategies, seeing("0,1", "0,1")) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("kind", [distinit.AffinityFSDPStrategy, fabric.AffinityFSDPStrategy])
@pytest.mark.parametrize(
    ("name", "arguments", "ranks", "visible", "problem"),
    [
        ("HYBRID_SHARD", {}, 8, 1, "neither shard"),
        ("_HYBRID_SHARD_ZERO2", {}, 8, 1, "neither shard"),
        ("HYBRID_SHARD", {}, 4, 8, "4 ranks can't form groups of 8"),
        ("HYBRID_SHARD", {}, 8, 2, None),
        ("HYBRID_SHARD", {}, 1, 1, None),
        ("HYBRID_SHARD", {"device_mesh": (2, 4)}, 8, 1, None),
        ("HYBRID_SHARD", {"process_group": ("shards", "replicas")}, 8, 1, None),
        ("FULL_SHARD", {}, 8, 1, None),
    ],
)
def test_fsdp_is_refused_only_where_it_would_go_wrong(
    monkeypatch, kind, name, arguments, ranks, visible, problem
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    strategy = kind(sharding_strategy=name, auto_wrap_policy={torch.nn.Linear}, **arguments)
    strategy.cluster_environment = Mock(world_size=lambda: ranks)
    found = sharding.problem_of(strategy, torch.device("cuda", 0))
    assert found is None if problem is None else problem in found
