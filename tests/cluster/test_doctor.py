"""The doctor under real launchers, on three nodes."""

import sys

import pytest

from tests.cluster.test_mpi import OPEN_MPI
from tests.doctor.reading import findings, the_report

pytestmark = pytest.mark.cluster
DOCTOR = f"{sys.executable} -m lightning_distinit doctor --json"


def examine(cluster, script, *, is_ok):
    finished = cluster.attempt(script)
    report = the_report(finished.output)
    assert (finished.status == 0, report["ok"]) == (is_ok, is_ok), finished.output
    return report


def test_a_healthy_cluster_gets_no_warning_but_that_its_nodes_share_a_core(binding_cluster):
    report = examine(binding_cluster, f"srun -N3 -n3 {DOCTOR}", is_ok=True)
    assert findings(report) == []
    # All three nodes are one machine, and each gives its task the first core.
    assert [(finding["id"], finding["ranks"]) for finding in report["findings"]] == [
        ("partial-core", [0, 1, 2])
    ]
    assert [report["ranks"][0][name] for name in ("is_batch_job", "has_time_limit")] == [False, False]
    assert (report["launcher"], report["address"]) == ("slurm", "node01")
    assert [record["host"] for record in report["ranks"]] == ["node01", "node02", "node03"]
    assert all(record["link_gb_per_s"] > 0 and record["bus_gb_per_s"] > 0 for record in report["ranks"])


def test_a_slow_link_a_small_shm_and_a_variable_are_each_traced_to_their_node(cluster, tmp_path):
    (tmp_path / "task.sh").write_text(f'test "$(hostname)" = node02 && export NCCL_PROTO=LL\nexec {DOCTOR}\n')
    script = """
        trap 'ssh node03 /usr/sbin/tc qdisc delete dev eth0 root; ssh node01 umount /dev/shm' EXIT
        ssh node03 /usr/sbin/tc qdisc add dev eth0 root tbf rate 160mbit burst 128kb latency 200ms
        ssh node01 mount -t tmpfs -o size=64m tmpfs /dev/shm
        srun -N3 -n3 sh task.sh
    """
    report = examine(cluster, script, is_ok=True)
    assert findings(report) == [("variable-differs", [1]), ("small-shm", [0]), ("slow-link", [2])]
    # 160 Mbit/s is 0.02 GB/s, and the first 128 KiB pass at once.
    assert report["ranks"][2]["link_gb_per_s"] < 0.022


def test_a_wrong_address_is_reported_once(cluster):
    report = examine(cluster, f"MASTER_ADDR=localhost srun -N2 -n2 {DOCTOR} --timeout 5", is_ok=False)
    assert findings(report) == [("wrong-address", [1])]
    assert "MASTER_ADDR=localhost is a loopback address" in report["findings"][0]["seen"]


def test_without_its_first_node_the_job_still_reports_once(cluster):
    script = f"srun -N3 -n3 sh -c 'test $SLURM_PROCID = 0 || exec {DOCTOR} --timeout 5'"
    assert findings(examine(cluster, script, is_ok=False)) == [("unreachable", [1, 2])]


def test_open_mpi(cluster):
    report = examine(cluster, f"{OPEN_MPI} --bind-to none -H node02,node01 -n 2 {DOCTOR}", is_ok=True)
    assert (report["launcher"], report["address"], findings(report)) == ("openmpi", "node02", [])


def batch(cluster, options, command):
    (cluster.folder / "job.sh").write_text(f"#!/bin/bash\n#SBATCH --time=10 {options}\n{command}\ntrue\n")
    return examine(
        cluster, f"{cluster.submit('job.sh')}; scontrol show job $job | grep -q Restarts=0", is_ok=True
    )


def test_a_wrapper_that_would_die_of_the_signal_is_traced_to_its_node(cluster, tmp_path):
    (tmp_path / "task.sh").write_text(f'test "$(hostname)" = node01 && exec {DOCTOR}\n{DOCTOR}\ntrue\n')
    report = batch(cluster, "-N2 -n2 --signal=USR1@120", "srun bash task.sh")
    assert findings(report) == [("signal-lost", [1])]
    assert "it would kill bash" in report["findings"][-1]["seen"]
    main = report["ranks"][0]
    expected = {"has_monitor": True, "may_requeue": True, "time_limit_s": 600, "kill_wait_s": 5}
    assert {name: main[name] for name in expected} == expected
    assert 400 < main["seconds_left"] <= 600


def test_a_signal_for_the_batch_script_of_a_job_that_may_not_requeue(cluster):
    report = batch(cluster, "--no-requeue --signal=B:USR1@30", f"srun {DOCTOR}")
    assert findings(report) == [("no-requeue", [0]), ("signal-lost", [0]), ("signal-late", [0])]


def test_a_firewall_that_lets_only_the_rendezvous_through_and_no_slurm_commands(cluster, tmp_path):
    """gloo has a network of its own, as NCCL often has."""
    rule = "to 10.77.0.11 ipproto tcp dport 32768-60999 prohibit"
    (tmp_path / "task.sh").write_text(f"""
        PATH=/usr/sbin:$PATH
        ip link add fast link eth0 up type macvlan mode bridge
        ip address add 10.78.0.1$SLURM_NODEID/24 dev fast
        test $SLURM_NODEID = 0 || ip rule add {rule}
        env -u SLURM_JOB_END_TIME PATH=/nonexistent GLOO_SOCKET_IFNAME=fast {DOCTOR}
        status=$?
        ip link delete fast
        test $SLURM_NODEID = 0 || ip rule delete {rule}
        exit $status
    """)
    report = examine(cluster, "srun -w node01,node02 -n2 sh task.sh", is_ok=True)
    assert findings(report) == [("monitor-port", [1]), ("no-scontrol", [0]), ("unknown-time-limit", [0])]
