"""The checks, on simulated records."""

from dataclasses import replace

import pytest

from lightning_distinit.doctor.diagnosis import diagnose
from lightning_distinit.doctor.records import Record
from lightning_distinit.placement.advice import advise
from lightning_distinit.placement.planner import RankResources, plan
from tests.doctor.simulated import changed, healthy, server
from tests.support.processes import ROOT

JOB = healthy(["dgx-a100"] * 128)
ALL, NODE = range(1024), range(16, 24)


def found(records):
    return [(finding.id, finding.severity, list(finding.ranks)) for finding in diagnose(records).findings]


def text_of(records):
    (finding,) = diagnose(records).findings
    return f"{finding.seen} {finding.fix}"


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "tests/data/machines").glob("*.json")])
def test_a_healthy_cluster_of_any_recorded_server_has_no_finding(name):
    assert found(healthy([name] * 3 + ["dgx-a100"])) == []


FAULTS = {
    "wrong-sum": ([9], {"wrong_sums": 1}, "error", "rank 9 on gpu002"),
    "silent-ranks": (NODE, {"stage": "compute"}, "error", "Ranks 16-23 on gpu003 stopped answering"),
    "hung": ([3], {"stage": "copy", "has_answered": True}, "error", "while timing copies"),
    "failed": ([3], {"stage": "copy", "error": "CUDA error: ECC"}, "error", "CUDA error: ECC"),
    "version-differs": (
        NODE,
        {"versions": {**JOB[0].versions, "NCCL": "2.19"}},
        "warning",
        "2.19 for ranks 16",
    ),
    "variable-differs": (NODE, {"variables": {}}, "warning", "NCCL_SOCKET_IFNAME differs: unset for"),
    "no-gpu": (NODE, {"unusable_gpus": 8}, "warning", "driver 550.54"),
    "shared-gpu": ([8, 9], {"gpu": "one"}, "warning", "--gpus-per-node"),
    "far-cpus": ([8], {"cpus": "64-79"}, "warning", "enforce-binding"),
    "shared-cores": ([8, 9], {"cores": "32-39"}, "warning", "CPUs 32-39"),
    "few-cores": ([8], {"loader_cores": 1}, "warning", "--cpus-per-task"),
    "small-shm": (NODE, {"shm_free_bytes": 64 << 20}, "warning", "64 MiB free on gpu003"),
    "low-memlock": (NODE, {"locked_memory_bytes": 65536}, "warning", "ulimit -l unlimited"),
    "few-files": ([0], {"open_files": 1024}, "error", "ulimit -n 4096"),
    "start-up": (NODE, {"notices": ["Only 8 of 16 GPUs. Use all."]}, "warning", "on gpu003). Use all."),
    "slow-compute": (NODE, {"gflops": [150_000.0]}, "warning", "All of ranks 16-23 on gpu003 computed at"),
    "partial-core": (ALL, {"core_share": 0.25}, "warning", "on gpu[001-128] got as little as 25% of a core"),
    "monitor-port": (
        [16],
        {"monitor_port_error": "gpu001:40000 (timed out)"},
        "warning",
        "ip_local_port_range",
    ),
    "no-monitor": (
        ALL,
        {"monitor_error": "It is off: no fork. More."},
        "warning",
        "no fork. The guard needs",
    ),
    "slow-copy": ([777], {"copy_gb_per_s": 12.0}, "warning", "Rank 777 on gpu098 copied to the GPU at 12"),
    "slow-link": (NODE, {"link_gb_per_s": 5.0}, "warning", "ibstat"),
    "infiniband-down": (NODE, {"infiniband": ["mlx5_0"]}, "warning", "gpu003 than on like nodes: 1 against"),
    "nccl-sockets": (ALL, {"network": "Socket"}, "warning", "on gpu[001-128], though InfiniBand is up"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_among_1024_ranks_gives_its_finding_and_no_other(name):
    ranks, changes, severity, words = FAULTS[name]
    records = changed(JOB, ranks, **changes)
    assert found(records) == [(name, severity, list(ranks))]
    assert words in text_of(records)
    assert diagnose(records).status == (severity == "error")
    assert f"`{name}`" in (ROOT / "docs/doctor.md").read_text()


HARMLESS = {
    "one slow interval": ([5], {"gflops": [50_000.0, 240_000.0, 60_000.0]}),
    "most of a core": (ALL, {"core_share": 0.7}),
    "another model of GPU": (NODE, {"model": "older", "gflops": [90_000.0], "copy_gb_per_s": 11.0}),
    "other adapters with other GPUs": (NODE, {"model": "older", "infiniband": ["mlx4_0"]}),
    "sockets without InfiniBand": (ALL, {"network": "Socket", "infiniband": []}),
    "low memlock without InfiniBand": (ALL, {"locked_memory_bytes": 65536, "infiniband": []}),
    "the usual file limit, away from rank 0": (NODE, {"open_files": 1024}),
}


@pytest.mark.parametrize(("ranks", "changes"), HARMLESS.values(), ids=HARMLESS)
def test_what_does_no_harm_gives_no_finding(ranks, changes):
    assert found(changed(JOB, ranks, **changes)) == []


def test_one_node_needs_no_infiniband():
    assert found(changed(healthy(["dgx-a100"]), ALL, network="Socket", locked_memory_bytes=65536)) == []


def test_the_node_without_infiniband_is_named_when_all_use_sockets():
    records = changed(changed(JOB, ALL, network="Socket"), NODE, infiniband=[])
    assert found(records) == [("infiniband-down", "warning", list(NODE))]


def test_each_local_rank_may_have_its_own_adapter():
    records = [replace(record, variables={"NCCL_IB_HCA": f"mlx5_{record.local_rank}"}) for record in JOB]
    assert found(records) == []
    assert found(changed(records, [9], variables={})) == [("variable-differs", "warning", [9])]


def test_the_fix_names_the_cause():
    assert "Unset NCCL_IB_DISABLE=1." in text_of(
        changed(JOB, ALL, network="Socket", variables={"NCCL_IB_DISABLE": "1"})
    )
    assert "libibverbs" in text_of(changed(JOB, ALL, network="Socket", variables={"NCCL_IB_HCA": "mlx5"}))
    assert "docker --cpus" in text_of(changed(JOB, NODE, cpu_quota=8.0))


@pytest.mark.parametrize(
    ("first", "second", "by_cpu_time", "is_slow"),
    [
        ([60, 60, 60], [60, 60, 60], 60, False),
        ([60, 60, 60], [30, 30, 30], 60, False),  # Two nodes of the test cluster on one core.
        ([60, 60, 60], [30, 30, 30], 30, False),  # A busy sibling hyperthread.
        ([12, 55, 20], [6, 7, 5], 60, False),  # Heavy load, and luck.
        ([60, 60, 60], [20, 19, 20], 60, True),
        ([20, 20, 20], [3, 3, 3], 60, True),
        ([60, 60, 60], [15, 15, 15], 15, True),
    ],
)
def test_a_cpu_rank_is_slow_only_by_a_clear_margin(first, second, by_cpu_time, is_slow):
    records = [
        Record(0, 2, "a", stage="done", gflops=first, cpu_time_gflops=60),
        Record(1, 2, "a", stage="done", gflops=second, cpu_time_gflops=by_cpu_time),
    ]
    assert found(records) == [("slow-compute", "warning", [1])] * is_slow


def test_ranks_that_are_all_equally_slow_are_compared_with_their_own_speed_by_cpu_time():
    records = [
        Record(rank, 2, "a", stage="done", gflops=[16, 15], cpu_time_gflops=65, core_share=0.25)
        for rank in (0, 1)
    ]
    assert found(records) == [("partial-core", "warning", [0, 1])]
    assert "16 GFLOP/s at best, against 65 GFLOP/s" in text_of(records)
    assert "On a it is 0.5 CPUs, for 2 ranks." in text_of(changed(records, [0, 1], cpu_quota=0.5))
    assert "--exclusive" in text_of(changed(records, [0, 1], cpu_quota=2.0))
    assert found(changed(records, [0, 1], cores="0")) == [("shared-cores", "warning", [0, 1])]
    assert found(changed(records, [0], gflops=[65], core_share=1.0)) == [("slow-compute", "warning", [1])]


@pytest.mark.parametrize(
    ("launcher", "cpus", "changes", "name"),
    [
        ("openmpi", {48}, {"loader_cores": 1}, "few-cores"),
        ("slurm", {48}, {"loader_cores": 1}, "few-cores"),
        ("slurm", {64, 65}, {"cpus": "64-65"}, "far-cpus"),
    ],
)
def test_a_notice_that_repeats_a_finding_is_left_out(launcher, cpus, changes, name):
    machine = server("dgx-a100")
    resources = [RankResources(0, machine.gpus[0].pci, frozenset(cpus))]
    notices = advise(machine, resources, plan(machine, resources), launcher)
    assert found(changed(JOB, [0], notices=notices)) == [("start-up", "warning", [0])]
    assert found(changed(JOB, [0], notices=notices, **changes)) == [(name, "warning", [0])]


WAITING = changed(JOB, ALL, stage="meet", has_answered=True, cpus="", cores="", gflops=())
OTHERS = range(8, 1024)


@pytest.mark.parametrize(
    ("changes", "name", "words"),
    [
        ({"resolved": ["127.0.1.1"]}, "wrong-address", "loopback address (127.0.1.1)"),
        ({"resolved": []}, "wrong-address", "does not resolve"),
        ({}, "unreachable", "though it listens on port 12345 of gpu001"),
    ],
)
def test_ranks_that_cannot_reach_rank_0_are_told_why(changes, name, words):
    records = changed(WAITING, OTHERS, has_arrived=False, **changes)
    assert found(records) == [(name, "error", list(OTHERS))]
    assert words in text_of(records)


def test_the_address_of_another_host_is_wrong():
    records = changed(changed(WAITING, ALL, is_own_address=False), range(1, 1024), has_arrived=False)
    assert found(records) == [("wrong-address", "error", list(range(1, 1024)))]
    assert "is 10.77.0.11, but rank 0 runs on gpu001" in text_of(records)


def test_a_missing_node_is_not_blamed_on_rank_0s_own_view_of_its_name():
    records = [record for record in changed(WAITING, [0], resolved=["127.0.1.1"]) if record.rank not in NODE]
    assert found(records) == [("missing-ranks", "error", list(NODE))]


def test_the_quoted_error_is_the_cause_and_not_a_peers_lost_connection():
    records = changed(JOB, ALL, stage="all-reduce", error="Connection closed by peer")
    assert "Rank 700 says: out of memory" in text_of(changed(records, [700], error="out of memory"))


def test_no_unfinished_run_passes():
    for stage in ("device", "meet", "monitor", "connect", "all-reduce", "links", "copy", "compute", "finish"):
        for has_arrived in (True, False):
            for ranks in ([0], [1], [0, 1, 2, 3]):
                records = healthy(["polaris"])
                records = changed(records, ranks, stage=stage, has_answered=True, has_arrived=has_arrived)
                assert diagnose(records).status == 1, (stage, has_arrived, ranks)
                assert diagnose(records[1:]).status == 1, (stage, has_arrived, ranks)
