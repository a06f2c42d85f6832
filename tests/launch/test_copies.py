"""Signs that a process which seems to run alone is one of several copies."""

import pytest

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import detect, process
from lightning_distinit.launch.process import Ancestor, Process
from lightning_distinit.launch.request import unused_allocation


@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_rank_beside_a_world_size_is_refused(blank):
    with pytest.raises(LaunchError, match=f"RANK='{blank}' is blank, but WORLD_SIZE=2"):
        detect({"RANK": blank, "WORLD_SIZE": "2"}, Process())


@pytest.mark.parametrize("more", [{"WORLD_SIZE": "1"}, {"WORLD_SIZE": ""}, {"DISTINIT_LAUNCHER": "none"}])
def test_a_blank_rank_is_harmless_in_a_job_of_one(more):
    assert detect({"RANK": "", "WORLD_SIZE": "2"} | more, Process()).world_size == 1


def test_a_world_size_with_no_rank_warns_unless_lightning_starts_that_many():
    assert "WORLD_SIZE=2, but RANK is not set" in unused_allocation(1, 1, {"WORLD_SIZE": "2"})
    assert unused_allocation(2, 1, {"WORLD_SIZE": "2"}) is None
    assert unused_allocation(1, 1, {"WORLD_SIZE": "2", "LOCAL_RANK": "0"}) is None


@pytest.mark.parametrize(
    ("environ", "is_warned"),
    [
        ({"PBS_NODENUM": "1"}, True),
        ({"PBS_NODENUM": "0", "PBS_VNODENUM": "2"}, True),
        ({"PBS_NODENUM": "0", "PBS_VNODENUM": "0", "PBS_TASKNUM": "1"}, False),
        ({"PBS_NODENUM": "1", "NODE_RANK": "1"}, False),
        ({"PBS_NODENUM": "1", "RANK": "1", "WORLD_SIZE": "2"}, False),
        ({"PBS_NODENUM": "1", "DISTINIT_LAUNCHER": "none"}, False),
    ],
)
def test_pbsdsh(environ, is_warned):
    assert ["pbsdsh" in warning for warning in detect(environ, Process()).warnings] == [True] * is_warned


APPTAINER = "Apptainer runtime parent: image.sif"


@pytest.mark.parametrize(
    ("parent", "tasks", "initial", "environ", "expected"),
    [
        ("slurmstepd: [7.0]", [APPTAINER] * 2, "", {}, "srun started at least 2 copies"),
        ("slurmstepd: [7.0]", ["sh run"], "SLURM_STEP_NUM_TASKS=8", {}, "srun started at least 8 copies"),
        ("orted", [APPTAINER] * 4, "", {}, "mpirun started at least 4 copies"),
        ("hydra_pmi_proxy", [APPTAINER] * 2, "", {}, "mpiexec started at least 2 copies"),
        ("slurmstepd: [7.0]", [APPTAINER], "", {}, None),
        ("slurmstepd: [7.0]", [APPTAINER, "sleep 9"], "", {}, None),
        ("slurmstepd: [7.0]", ["sh run"], "SLURM_STEP_NUM_TASKS=1", {}, None),
        ("slurmstepd: [7.0]", ["bash"], "SLURM_STEP_NUM_TASKS=2\0SLURM_PTY_PORT=1", {}, None),
        ("slurmstepd: [7.batch]", ["sh run"], "SLURM_STEP_NUM_TASKS=8", {}, None),
        ("slurmstepd: [7.0]", [APPTAINER] * 2, "", {"DISTINIT_LAUNCHER": "none"}, None),
        ("slurmstepd: [7.0]", [APPTAINER] * 2, "", {"NODE_RANK": "0"}, None),
        ("bash", [APPTAINER] * 2, "", {}, None),
    ],
)
def test_a_launcher_whose_variables_were_removed(
    monkeypatch, tmp_path, parent, tasks, initial, environ, expected
):
    """Builds the ``/proc`` of a launcher's process 5 and its tasks. The first task is our parent."""
    name = parent.partition(":")[0]
    rows = [(5, name, 1, parent), *((10 + n, "starter", 5, task) for n, task in enumerate(tasks))]
    for pid, program, parent_pid, command in rows:
        (tmp_path / str(pid)).mkdir()
        files = {"stat": f"{pid} ({program}) S {parent_pid}", "cmdline": command, "environ": initial}
        for file, content in files.items():
            (tmp_path / str(pid) / file).write_text(content)
    monkeypatch.setattr(process, "_PROC", tmp_path)
    monkeypatch.setattr(process, "read_ancestors", lambda: [Ancestor(10, "starter"), Ancestor(5, name)])
    warnings = detect(environ, process.inspect_process(environ)).warnings
    assert [warning.partition(" of this")[0] for warning in warnings] == ([expected] if expected else [])
