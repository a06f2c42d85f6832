"""Real jobs on a real three-node Slurm cluster."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.cluster.conftest import UNTIL_IDLE
from tests.support.jobs import assert_one_job, nodes_of, records_in, train_command
from tests.support.processes import ROOT

pytestmark = pytest.mark.cluster

# sbatch's options (None: run on the login host), the script, and each rank's node.
LAUNCHES = {
    "sbatch and srun": ("-N2 --ntasks-per-node=2", "srun {train}", "1122"),
    "srun -n4": (None, "srun -N2 -n4 {train}", "1122"),
    "smaller step": ("-N2 --ntasks-per-node=2", "srun -N1 -n2 {train}", "11"),
    "without the first node": ("-N3 --ntasks-per-node=1", "srun -N2 -n2 -w node02,node03 {train}", "23"),
    "uneven": (None, "srun -N2 -n3 {train}", "112"),
    "cyclic": ("-N2 --ntasks-per-node=2", "srun -m cyclic {train}", "1212"),
    "plane": (None, "srun -N2 -n3 -m plane=1 {train}", "121"),
    "arbitrary": (
        None,
        "printf 'node02\\nnode01\\nnode02\\n' >hosts; SLURM_HOSTFILE=hosts srun -n3 {train}",
        "212",
    ),
    "arbitrary with no file": (None, "srun -n2 -m arbitrary -w node03,node01 {train}", "31"),
    "heterogeneous": (None, "srun -N1 -n2 -w node02 {train} : -N1 -n1 -w node01 {train}", "221"),
    "heterogeneous step": ("-N3 -n6", "srun -N1 -n1 -w node03 {train} : -N1 -n1 -w node01 {train}", "31"),
    "named bash": (None, "srun -N1 -n2 bash -c {quoted}", "11"),
    "named interactive": ("-J interactive -N2 -n2", "srun {train}", "12"),
    "Cray's MPI plugin": (None, "srun --mpi=cray_shasta -N2 -n2 {train}", "12"),
    "salloc and srun": (None, "salloc -N2 -n2 srun {train}", "12"),
    "srun from a torchrun worker": (None, "{torchrun} --standalone --no-python srun -N2 -n2 {train}", "12"),
    "RANK exported in the batch script": (
        "-N2 -n2",
        "export RANK=$SLURM_PROCID WORLD_SIZE=2; srun {train}",
        "12",
    ),
    "a program under --pty": (None, "script -qec 'srun -N1 -n2 --pty bash rank.sh' /dev/null", "11"),
    "torchrun": (
        "-N1 --ntasks-per-node=2",
        "{torchrun} --standalone --nproc-per-node=2 --no-python {train}",
        "11",
    ),
    "srun torchrun": (
        "-N2 --ntasks-per-node=1",
        "srun {torchrun} --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node01:29400 --no-python {train}",
        "12",
    ),
}
TORCHRUN = f"{sys.executable} -m torch.distributed.run"


@pytest.mark.parametrize(("options", "script", "nodes"), LAUNCHES.values(), ids=LAUNCHES)
def test_the_launch_forms_one_job(binding_cluster, tmp_path, options, script, nodes):
    train = shlex.join(train_command(tmp_path))
    (tmp_path / "rank.sh").write_text(f"{train}\ntrue\n")
    script = script.format(train=train, quoted=shlex.quote(f"{train}; true"), torchrun=TORCHRUN)
    output = binding_cluster.run(binding_cluster.batch(options, script) if options else script)
    records = records_in(tmp_path)
    assert_one_job(records, len(nodes))
    assert nodes_of(records) == nodes
    assert records[0]["variables"]["MASTER_ADDR"] == records[0]["host"]
    assert output.count("lightning-distinit: launcher") == 1


def test_two_steps_at_once_are_two_jobs(cluster, tmp_path):
    steps = [f"srun --exact -N2 -n2 {shlex.join(train_command(tmp_path / name))}" for name in "ab"]
    cluster.run(cluster.batch("-N2 --ntasks-per-node=2", f"{steps[0]} & {steps[1]} && wait $!"))
    one, other = records_in(tmp_path / "a"), records_in(tmp_path / "b")
    assert_one_job(one, 2)
    assert_one_job(other, 2)
    assert one[0]["variables"]["MASTER_PORT"] != other[0]["variables"]["MASTER_PORT"]


@pytest.mark.parametrize(
    "script",
    [
        "srun -n1 -c2 {train}",
        "script -qec 'srun -N1 --ntasks-per-node=2 --pty bash' /dev/null < <(cat typed; exec sleep 1)",
        "srun -N2 -n2 sh -c 'test $SLURM_PROCID = 1 || sbatch -Q -w node03 -N1 -n2 run.sh'; " + UNTIL_IDLE,
    ],
    ids=["one task", "--pty shell of two tasks", "batch job submitted from a step"],
)
def test_lightning_starts_the_ranks_where_slurm_has_not(cluster, tmp_path, script):
    train = shlex.join(train_command(tmp_path, devices=2))
    (tmp_path / "typed").write_text(f"{train}; exit\n")
    (tmp_path / "run.sh").write_text(f"#!/bin/sh\nexec {train}\n")
    cluster.run(script.format(train=train))
    assert_one_job(records_in(tmp_path), 2)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("-N2 --ntasks-per-node=1", {"plugin": False}),
        ("-n2 -m arbitrary -w node02,node01", {"strategy": "ddp", "devices": 1, "num_nodes": 2}),
        (  # As in Slurm 26.05, no variable shows that rank 0 is not on the first node.
            "-n2 -m arbitrary -w node02,node01 env -u SLURM_DISTRIBUTION",
            {"strategy": "ddp", "devices": 1, "num_nodes": 2},
        ),
    ],
    ids=["strategy", "plugin", "plugin with rank 0 elsewhere"],
)
def test_each_argument_works_alone(cluster, tmp_path, options, arguments):
    cluster.run(f"srun {options} {shlex.join(train_command(tmp_path, **arguments))}")
    assert_one_job(records_in(tmp_path), 2)


@pytest.mark.parametrize(
    ("script", "arguments", "message", "times"),
    [
        ("srun -N1 -n2 ", {"devices": 3}, "devices=3, but slurm started 2 ranks per node", 2),
        ("", {"num_nodes": 2}, "Launch with srun --nodes=2", 1),
    ],
)
def test_a_contradiction_fails_the_job(cluster, tmp_path, script, arguments, message, times):
    script += shlex.join(train_command(tmp_path, **arguments))
    finished = cluster.attempt(cluster.batch("-N2 --ntasks-per-node=2", script))
    assert finished.status != 0
    assert finished.output.count(message) == times
    assert not records_in(tmp_path)


@pytest.mark.parametrize(
    ("options", "devices"),
    [("--gpus-per-node=2", ["cuda:0", "cuda:1"]), ("--gpus-per-task=1", ["cuda:0", "cuda:0"])],
)
def test_each_rank_takes_the_gpu_that_slurm_means(cluster, tmp_path, options, devices):
    cluster.run(f"srun -N1 -n2 {options} {sys.executable} {ROOT}/tests/support/fake_cuda.py .")
    assert [(r["gpu"], r["device"]) for r in records_in(tmp_path)] == list(enumerate(devices))


# Gives one task its own /etc/hosts, in which its node's name is a loopback address, as on Debian.
AS_ON_DEBIAN = """hosts=$(mktemp)
sed "s/.* $(hostname)$/127.0.1.1 $(hostname)/" /etc/hosts >$hosts
mount --bind $hosts /etc/hosts
exec "$@"
"""


@pytest.mark.parametrize("nodes", ["node01|node02", "node01", "node02"])
def test_gloo_connects_where_a_nodes_name_is_a_loopback_address(cluster, tmp_path, nodes):
    (tmp_path / "debian.sh").write_text(AS_ON_DEBIAN)
    (tmp_path / "rank.sh").write_text(
        f'case $(hostname) in {nodes}) exec unshare --mount sh -e debian.sh "$@";; esac; exec "$@"'
    )
    train = shlex.join(train_command(tmp_path, strategy={"timeout": 60}))
    cluster.run(f"srun -N2 -n3 -w node01,node02 sh rank.sh {train}")
    assert_one_job(records_in(tmp_path), 3)


def test_every_rank_ends_when_rank_0_cannot_listen(cluster, tmp_path):
    """slurmd has this port."""
    finished = cluster.attempt(
        f"MASTER_PORT=6818 srun -N2 -n2 {shlex.join(train_command(tmp_path))}", timeout=90
    )
    assert finished.status != 0
    assert finished.output.count("LaunchError: Rank 0 can't listen on port 6818 of node01") == 2


def test_the_example_batch_file(cluster, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    output = cluster.run(
        f"PATH={Path(sys.executable).parent}:$PATH; {cluster.submit('examples/train.sbatch')}"
    )
    assert "launcher slurm, 4 ranks on 2 nodes, address node01:" in output
    assert output.count("epoch 4: loss") == 1
