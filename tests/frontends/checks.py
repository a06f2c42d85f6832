"""What must hold for a job of ``train.py``."""

import re

from tests.frontends.train import SAMPLES
from tests.support.jobs import records_in
from tests.support.processes import ROOT

TRAIN = ROOT / "tests/frontends/train.py"
KILL = "kill"


def assert_trained_as_one(folder, output, ranks=2):
    records = records_in(folder)
    assert [record["group"] for record in records] == [[rank, ranks] for rank in range(ranks)], output
    assert sorted(sample for record in records for sample in record["seen"]) == list(range(SAMPLES))
    assert all(record["weights"] == records[0]["weights"] for record in records)
    assert output.count("lightning-distinit: launcher") == 1, output
    return records


def assert_rank_1_is_named(output, cause="(was killed|died)"):
    assert re.search(rf"\[rank 0\] lightning-distinit: ending the job: rank 1 on \S+ {cause}", output), output
