"""The choice of GPU and its L2 limit, with real ranks and a stand-in for the CUDA driver."""

import os

import pytest

from tests.support.fake_cuda import choose
from tests.support.forked import attempt, bare_ranks, slurm_ranks, succeed, values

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
