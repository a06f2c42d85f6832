"""``check_consistency`` in plain torch, Fabric and Accelerate, and Fabric's own checkpoints."""

from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, random_split

import lightning_distinit as distinit
from lightning_distinit.consistency.checker import Checker
from lightning_distinit.fabric import AffinityDDPStrategy
from tests.consistency.cases import assert_silent, assert_warned_once, outcomes, rank
from tests.support.forked import bare_ranks, succeed


def plain(**options):
    distinit.init("gloo", failure_guard=False, **options)
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loader = DataLoader(range(8), sampler=DistributedSampler(range(8)))
    return model, torch.optim.SGD(model.parameters(), 0.1), loader


def with_fabric():
    fabric = Fabric(accelerator="cpu", strategy=AffinityDDPStrategy(failure_guard=False))
    fabric.launch()
    layer = torch.nn.Linear(2, 2)
    return fabric, *fabric.setup(layer, torch.optim.SGD(layer.parameters(), 0.1))


def agreement():
    model, optimizer, loader = plain()
    distinit.check_consistency(model, optimizer, loader, torch.nn.Linear(2, 2), step=3, config={"a": 1})
    with model.no_sync():
        model.module.bias.data += rank()
        distinit.check_consistency(model)


def turned_off():
    distinit.check_consistency(*plain(consistency_checks=False), step=rank())


def steps():
    distinit.check_consistency(*plain(), step=8 * rank())


def strict():
    distinit.check_consistency(*plain(consistency_checks="error"), width=3 + rank())


def drift():
    model, *_ = plain()
    for _ in range(3):
        distinit.check_consistency(model)
        model.module.bias.data += rank()


def with_a_file_store():
    distinit.check_consistency(*plain(init_method=f"file://{Path('store').absolute()}"), width=3 + rank())


def fabrics_loader():
    fabric, model, optimizer = with_fabric()
    loader = fabric.setup_dataloaders(DataLoader(random_split(range(20), [12, 8])[0]))
    distinit.check_consistency(model, optimizer, loader)


def fabrics_checkpoint():
    fabric, model, optimizer = with_fabric()
    fabric.save("first.ckpt", state := {"model": model, "optimizer": optimizer, "step": 1})
    if rank() == 0:
        fabric.strategy.save_checkpoint("alone.ckpt", state)
    fabric.barrier()
    model.weight.data += rank()
    fabric.save("second.ckpt", state)


@pytest.mark.slow
def test_plain_torch_and_fabric():
    cases = [agreement, turned_off, steps, strict, drift, fabrics_loader, fabrics_checkpoint]
    told = outcomes([*cases, with_a_file_store])
    assert_silent(told[agreement])
    assert_silent(told[turned_off])
    assert all("step 0 for rank 0; step 8 for rank 1" in one.error for one in told[steps])
    assert all("width is 3 for rank 0; 4 for rank 1" in one.error for one in told[strict])
    assert_warned_once(told[drift], "bias has other values on rank 1 than on rank 0")
    assert_warned_once(told[with_a_file_store], "width is 3 for rank 0; 4 for rank 1")
    assert_warned_once(told[fabrics_loader], "the loader's data holds other samples on rank 1")
    assert_warned_once(told[fabrics_checkpoint], "weight has other values on rank 1 than on rank 0")


def after_a_restart():
    """Rank 0 had begun a check when the earlier attempt crashed, and the store has outlived that."""
    torch.distributed.init_process_group(
        "gloo", f"file://{Path('store').absolute()}", rank=rank(), world_size=2
    )
    if rank() == 0:
        Checker(True, None).post("script", {"start": lambda: {"position": "step 100"}})
    torch.distributed.barrier()
    for step in (0, 200):
        distinit.check_consistency(step=step)
    distinit.check_consistency(width=3 + rank())


def two_models_in_a_container():
    fabric, first, _ = with_fabric()
    both = torch.nn.ModuleDict({"first": first, "second": fabric.setup(torch.nn.Linear(2, 2))})
    first.weight.data += rank()
    distinit.check_consistency(both)


def nested_state():
    fabric, model, _ = with_fabric()
    model.weight.data += rank()
    fabric.save("nested.ckpt", {"models": {"all": [model]}})


@pytest.mark.slow
def test_stale_keys_and_containers():
    told = outcomes([after_a_restart, two_models_in_a_container, nested_state])
    assert_warned_once(told[after_a_restart], "width is 3 for rank 0; 4 for rank 1")
    assert_warned_once(told[two_models_in_a_container], "apart: first.weight has other values on rank 1")
    assert_warned_once(told[nested_state], "weight has other values on rank 1")


def with_accelerate():
    from accelerate import Accelerator

    from lightning_distinit.accelerate import setup

    setup(cpu=True, failure_guard=False)
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    model, optimizer, loader = Accelerator().prepare(layer, optimizer, DataLoader(range(7 + rank())))
    distinit.check_consistency(model, optimizer)
    print("agreed", flush=True)
    layer.bias.data += rank()
    distinit.check_consistency(model, loader)
    optimizer.param_groups[0]["momentum"] = 0.5 * rank()
    distinit.check_consistency(optimizer)


@pytest.mark.slow
def test_accelerate():
    before, after = succeed(with_accelerate, bare_ranks(2))[0].output.split("agreed")
    assert "The ranks" not in before
    assert "The length of the loader's data differs between the ranks: 7 for rank 0; 8 for rank 1" in after
    assert "bias has other values on rank 1" in after
    assert "optimizer's momentum is 0 for rank 0; 0.5 for rank 1" in after


def test_a_lone_process_has_nobody_to_disagree_with(caplog):
    distinit.check_consistency(torch.nn.Linear(1, 1), step=0, lr=0.1)
    assert not caplog.records
    assert not torch.distributed.is_initialized()
