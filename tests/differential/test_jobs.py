"""Each job gives the same weights, files, return value and status with us as with stock Lightning."""

import json
import re
import shutil
import sys

import pytest
import torch
import yaml

from tests.differential.jobs import JOBS
from tests.support.processes import ROOT, run_together

ADDED_KEYS = ("data_position", "restart")
SCRIPT = """from tests.differential import jobs, project

if __name__ == "__main__":
    project.main(jobs.JOBS)
"""


def outcome_of(name, side, folder, zygote):
    """Every aspect of the job, and its output. Both sides use one path, because checkpoints hold it."""
    job, work, results = JOBS[name], folder / "work", folder / side
    work.mkdir()
    results.mkdir()
    (work / "train.py").write_text(SCRIPT)
    command = [sys.executable, *(job.python or ()), "train.py"]
    variables = {"TEST_JOB": name, "TEST_SIDE": side, "TEST_RESULTS": results, "CUDA_VISIBLE_DEVICES": ""}
    processes = run_together(
        [(command, env | variables) for env in job.launch()],
        cwd=work,
        zygote=zygote if job.python is None else None,
        timeout=100,
    )
    ranks = [json.loads(path.read_text()) for path in sorted(results.glob("*.json"))]
    outcome = {aspect: [rank[aspect] for rank in ranks] for aspect in ("returned", "raised", "weights")}
    outcome["status"] = [process.status for process in processes]
    outcome |= {str(path.relative_to(work)): content_of(path) for path in work.rglob("*") if path.is_file()}
    shutil.move(work, results / "work")
    return outcome, "\n".join(process.output for process in processes)


def content_of(path):
    if path.suffix == ".ckpt":
        checkpoint = torch.load(path, weights_only=True)  # One job shows that we add these keys.
        return without_tensors({key: one for key, one in checkpoint.items() if key not in ADDED_KEYS})
    if path.name == "config.yaml":  # LightningCLI saves our two arguments with the others.
        config = yaml.safe_load(path.read_text())
        del config["trainer"]["strategy"], config["trainer"]["plugins"]
        return config
    return path.read_text()


def without_tensors(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: without_tensors(item) for key, item in value.items()}
    return list(map(without_tensors, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("name", [pytest.param(name, marks=job.marks) for name, job in JOBS.items()])
def test_a_job_runs_as_with_stock(zygote, tmp_path, name):
    job = JOBS[name]
    stock, stock_output = outcome_of(name, "stock", tmp_path, zygote)
    ours, our_output = outcome_of(name, "ours", tmp_path, zygote)
    print(f"Stock:\n{stock_output}\nOurs:\n{our_output}")
    assert "lightning-distinit" not in stock_output
    assert "lightning-distinit: launcher" in our_output

    intended = job.difference.aspects if job.difference else {}
    if "status" not in intended:
        assert set(stock["status"]) == {job.status}
        assert {error is None for error in stock["raised"]} == {job.status == 0}
    assert not intended or ours != stock, "The difference has gone."
    for aspect, expected in intended.items():
        assert (stock.pop(aspect, None), ours.pop(aspect, None)) == expected, aspect
    assert ours == stock


def test_the_manual_lists_exactly_the_differences_that_the_jobs_have():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/differences.md").read_text(), re.MULTILINE)[2:]
    assert sorted(rows) == sorted({job.difference.row for job in JOBS.values() if job.difference})
