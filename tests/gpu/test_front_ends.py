"""Each front end with two real NCCL ranks, which see one GPU each and go by different local ranks."""

import pytest
import torch

import lightning_distinit as distinit
from tests.ending.job import nccl_on_one_gpu
from tests.frontends.checks import KILL, TRAIN, assert_rank_1_is_named, assert_trained_as_one
from tests.frontends.train import FRONT_ENDS
from tests.support.forked import slurm_ranks
from tests.support.scripts import python

pytestmark = pytest.mark.gpu


def one_node():
    return [variables | nccl_on_one_gpu(rank) for rank, variables in enumerate(slurm_ranks(2))]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_it_trains_and_exits_quietly(start, tmp_path, front_end):
    job = start(launcher=one_node(), command=[TRAIN, front_end, tmp_path])
    assert job.finish(120) == [0, 0], job.output
    assert_trained_as_one(tmp_path, job.output)
    assert "backend nccl, L2 fetch" in job.output
    assert "NCCL" not in job.output, job.output


def test_a_killed_rank_ends_a_plain_job(start, tmp_path):
    job = start(launcher=one_node(), command=[TRAIN, "plain", tmp_path, KILL])
    assert 0 not in job.finish(120), job.output
    assert_rank_1_is_named(job.output)


def shut_down_with_a_live_graph(arguments):
    value = torch.ones(1024, device=distinit.init().device)
    torch.distributed.all_reduce(value)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.distributed.all_reduce(value)
    graph.replay()
    print(f"sum {value[0].item()}")
    distinit.shutdown(**arguments)
    return graph, value  # They live on during the exit.


@pytest.mark.parametrize("arguments", [{}, {"exit_process": True}], ids=str)
def test_shutdown_with_a_live_graph_that_holds_a_collective(start, arguments):
    job = start(launcher=one_node(), command=python(shut_down_with_a_live_graph, arguments))
    assert job.finish(120) == [0, 0], job.output
    assert job.output.count("sum 4.0") == 2, job.output
