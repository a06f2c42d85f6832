"""Each front end's example, as two ranks that srun has started."""

import pytest

from tests.support.processes import ROOT
from tests.support.requirements import needs_fully_shard_on_cpu

SLOPE = "2 ranks found the slope 3.0"
COUNT = "2 ranks took 32 steps, and after 3 4 5 comes 6"  # Independent copies would take 64.
NAMES = ("torch", "accelerate", "fabric", "pytorch_lightning", "shards --fsdp")
SHARDS = pytest.param("shards", SLOPE, marks=needs_fully_shard_on_cpu)


@pytest.mark.parametrize(
    ("command", "result"),
    [
        *((name, SLOPE) for name in NAMES),
        SHARDS,
        pytest.param("transformers", COUNT, marks=pytest.mark.platforms),
    ],
)
def test_it_learns(start, command, result):
    name, *arguments = command.split()
    env = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}
    job = start(command=[ROOT / f"examples/with_{name}.py", *arguments], env=env)
    assert job.finish(150) == [0, 0], job.output
    assert job.output.count(result) == 1, job.output
