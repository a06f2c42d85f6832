"""Placement as a Trainer does it, with ranks that Lightning starts."""

import json
import os
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

from lightning_distinit import AffinityDDPStrategy
from tests.support import internals
from tests.support.processes import run
from tests.support.scripts import python


def masks():
    return sorted(
        {tuple(sorted(os.sched_getaffinity(int(task.name)))) for task in Path("/proc/self/task").iterdir()}
    )


def in_worker(batch):
    return {"masks": json.dumps(masks()), "seed": str(torch.initial_seed())}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        self.seen = {"masks": masks(), "threads": torch.get_num_threads()}
        self.seen |= {"worker": json.loads(batch["masks"]), "seed": batch["seed"]}
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(devices, affinity):
    lightning.seed_everything(1, workers=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=AffinityDDPStrategy(affinity=affinity),
        max_steps=1,
        barebones=True,
    )
    model = Model()
    trainer.fit(model, DataLoader(range(2), num_workers=1, collate_fn=in_worker))
    return model.seen


def fit_in_four_ways(cpus):
    internals.pretend_to_be_alone()
    rank, seen = os.environ.get("LOCAL_RANK", "0"), {}
    if rank == "0":
        os.sched_setaffinity(0, cpus)
        seen["unplaced"] = fit(1, None)
        seen["alone"] = fit(1, [str(cpus[0])])
    seen["first"] = fit(2, "exclusive")
    seen["second"] = fit(2, "exclusive")
    Path(f"{rank}.json").write_text(json.dumps(seen))


def test_ranks_get_their_own_cores_and_workers_keep_their_seeds(two_cores, tmp_path, zygote):
    finished = run(python(fit_in_four_ways, two_cores), cwd=tmp_path, zygote=zygote)
    assert finished.status == 0, finished.output
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    both = sorted(two_cores)

    unplaced, alone = ranks[0]["unplaced"], ranks[0]["alone"]
    assert unplaced["masks"] == [both]
    assert (alone["masks"], alone["threads"], alone["worker"]) == ([two_cores[:1]], 1, [both])
    assert alone["seed"] == unplaced["seed"]

    # The second rank was started by a process that had been bound to one core.
    assert sorted(rank["first"]["masks"] for rank in ranks) == [[[cpu]] for cpu in both]
    for rank in ranks:
        assert rank["first"]["worker"] == rank["first"]["masks"]
        assert rank["second"] == rank["first"]
    assert ranks[0]["first"]["seed"] != ranks[1]["first"]["seed"]
