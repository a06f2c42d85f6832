"""The benchmark runs, and writes its report. No figure is checked."""

import sys

import pytest

from tests.support.processes import run


@pytest.mark.platforms
def test_step_time_writes_a_table_and_a_plot(tmp_path):
    options = ["--rounds", "2", "--workloads", "small MLP, defaults on", "--output", tmp_path]
    options += ["--variants", "ours", "hand-written loop", "--busy", "1"]
    finished = run([sys.executable, "-m", "benchmarks.step_time", *options], {"CUDA_VISIBLE_DEVICES": ""})
    assert finished.status == 0, finished.output
    assert "| same weights in all runs | yes |" in (tmp_path / "step_time.md").read_text()
    assert len((tmp_path / "step_time.jsonl").read_text().splitlines()) == 6
    assert (tmp_path / "step_time.png").read_bytes().startswith(b"\x89PNG")
