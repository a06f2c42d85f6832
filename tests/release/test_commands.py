"""The commands of release 0.1.0 keep their flags and their JSON fields. A later release may add more."""

import json
import sys

import pytest

from tests.release.job import STORED
from tests.support.processes import run

MACHINE = json.loads((STORED / "machine.json").read_text())
ON_MACHINE = f"--machine={STORED / 'machine.json'}"
NONE = type(None)
DOCTOR = {
    **dict.fromkeys(("version", "world_size", "num_nodes", "port"), int),
    **dict.fromkeys(("launcher", "backend", "address"), str),
    **dict.fromkeys(("findings", "machines", "ranks"), list),
    "ok": bool,
}
DOCTORS_RANK = {
    **dict.fromkeys(("rank", "local_rank", "node_rank", "port", "unusable_gpus", "wrong_sums"), int),
    **dict.fromkeys(
        ("host", "stage", "error", "reason", "address", "backend", "device", "model", "gpu"), str
    ),
    **dict.fromkeys(("allowed", "cpus", "cores", "gpu_cpus", "network"), str),
    **dict.fromkeys(("launch_variables", "versions", "variables"), dict),
    **dict.fromkeys(("notices", "numa", "infiniband", "gflops"), list),
    **dict.fromkeys(("is_port_taken", "has_arrived", "is_hybrid"), bool),
    **dict.fromkeys(("loader_cores", "threads", "all_reduce_bytes"), int | NONE),
    **dict.fromkeys(("shm_free_bytes", "locked_memory_bytes", "open_files"), int | NONE),
    **dict.fromkeys(("cpu_quota", "latency_us", "cpu_time_gflops"), float | NONE),
    **dict.fromkeys(("bus_gb_per_s", "link_gb_per_s", "copy_gb_per_s"), float | NONE),
    "resolved": list | NONE,
    "is_own_address": bool | NONE,
    "gpu_pci": str | NONE,
}
FINDING = {**dict.fromkeys(("id", "severity", "seen", "why", "fix"), str), "ranks": list}


def distinit(*arguments, env=None, status=0):
    finished = run([sys.executable, "-m", "lightning_distinit", *arguments], env, timeout=90)
    assert finished.status == status, finished.output
    return finished.output


def answer(*arguments, **options):
    """The JSON object that the command prints. Warnings and progress may surround it."""
    output = "\n" + distinit(*arguments, "--json", **options)
    return json.JSONDecoder().raw_decode(output, output.index("\n{") + 1)[0]


def check_fields(record, types):
    assert {name: record[name] for name in types if not isinstance(record[name], types[name])} == {}


def test_env():
    variables = {"RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    variables |= {
        "GROUP_RANK": "2",
        "GROUP_WORLD_SIZE": "3",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1234",
    }
    launch = answer("env", env=variables)
    pinned = {"launcher": "torchrun", "rank": 5, "world_size": 6, "local_rank": 1, "local_world_size": 2}
    pinned |= {"node_rank": 2, "num_nodes": 3, "main_address": "127.0.0.1", "main_port": 1234}
    assert {name: launch[name] for name in pinned} == pinned
    assert (launch["variables"], launch["ignored"], launch["warnings"]) == (variables, [], [])
    assert isinstance(launch["reason"], str)


def test_bad_input_gives_status_2():
    assert "RANK" in distinit("env", env={"RANK": "first", "WORLD_SIZE": 2}, status=2)
    assert "--gpus" in distinit("plan", ON_MACHINE, "--gpus=8", status=2)


def test_topology_prints_a_machine_file_as_it_was_written():
    machine = answer("topology", ON_MACHINE)
    assert {name: machine[name] for name in MACHINE} == MACHINE
    assert answer("topology").keys() >= {"version", "cores", "packages", "numa", "gpus"}


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (
            ["--gpus=4,0", "--cpus=0-1,24-25"],
            [("0000:90:1c.0", [24, 25], [1]), ("0000:10:1c.0", [0, 1], [0])],
        ),
        (
            ["--gpus=0,1", "--cpus=0-1", "--affinity=exclusive"],
            [("0000:10:1c.0", [0], [0]), ("0000:10:1d.0", [1], [0])],
        ),
        (
            ["--gpus=0,1", "--cpus=0-1", "--affinity=node"],
            [("0000:10:1c.0", [0, 1], [0]), ("0000:10:1d.0", [0, 1], [0])],
        ),
        (["--ranks=2", "--cpus=0,24"], [(None, [0], [0]), (None, [24], [1])]),
    ],
)
def test_plan(flags, ranks):
    plan = answer("plan", ON_MACHINE, *flags)["ranks"]
    assert [rank["local_rank"] for rank in plan] == [0, 1]
    assert [(rank["gpu"], rank["cpus"], rank["numa"]) for rank in plan] == ranks


def test_doctor(tmp_path):
    page = tmp_path / "report.html"
    report = answer("doctor", "--ranks=1", "--timeout=80", f"--html={page}", env={"CUDA_VISIBLE_DEVICES": ""})
    check_fields(report, DOCTOR)
    assert (report["version"], report["ok"], report["launcher"], report["world_size"]) == (1, True, "none", 1)
    (rank,), (machine,) = report["ranks"], report["machines"]
    check_fields(rank, DOCTORS_RANK)
    assert (rank["stage"], rank["has_arrived"], rank["device"]) == ("done", True, "cpu")
    assert machine["hosts"] == [rank["host"]]
    assert machine["machine"]["version"] == 1
    assert "<html" in page.read_text()


def test_a_finding_of_the_doctor():
    report = answer("doctor", env={"RANK": "first", "WORLD_SIZE": 2}, status=1)
    (finding,) = report["findings"]
    check_fields(finding, FINDING)
    assert (report["ok"], finding["id"], finding["severity"]) == (False, "failed", "error")
    assert report["ranks"][0]["stage"] == "load"
