"""Real Open MPI and MPICH, with no mpi4py and no launch variables exported by hand."""

import ctypes
import shlex
import time
from functools import partial

import pytest

import lightning_distinit as distinit
from tests.support import internals
from tests.support.actions import carry_on, os_exit
from tests.support.jobs import assert_one_job, nodes_of, records_in, train_command
from tests.support.scripts import python

pytestmark = pytest.mark.cluster

OPEN_MPI = "mpirun.openmpi --allow-run-as-root -x PYTHONPATH"
MPICH = "mpiexec.mpich"
MPICH_BY_SSH = f"{MPICH} -launcher ssh -launcher-exec /run/cluster/bin/ssh"
STOCK = {"strategy": "ddp", "devices": 1, "num_nodes": 2}
LAUNCHES = {
    "Open MPI, one host": (None, f"{OPEN_MPI} -H node02:2 -n 2", {}, "22"),
    "Open MPI, two hosts": (None, f"{OPEN_MPI} -H node02:2,node01:1 -n 3", {}, "221"),
    "Open MPI, in sbatch": ("-N2 --ntasks-per-node=1", OPEN_MPI, {}, "12"),
    "Open MPI, stock strategy": (None, f"{OPEN_MPI} -H node03,node01 -n 2", STOCK, "31"),
    "MPICH, one host": (None, f"{MPICH_BY_SSH} -hosts node02:2 -n 2", {}, "22"),
    "MPICH, two hosts": (None, f"{MPICH_BY_SSH} -hosts node02,node01 -n 3", {"plugin": False}, "212"),
    "MPICH, in sbatch": ("-N2 --ntasks-per-node=1", MPICH, {}, "12"),
}


@pytest.mark.parametrize(("options", "launcher", "arguments", "nodes"), LAUNCHES.values(), ids=LAUNCHES)
def test_the_launch_forms_one_job(binding_cluster, tmp_path, options, launcher, arguments, nodes):
    script = f"{launcher} {shlex.join(train_command(tmp_path, **arguments))}"
    binding_cluster.run(binding_cluster.batch(options, script) if options else script)
    records = records_in(tmp_path)
    assert_one_job(records, len(nodes))
    assert nodes_of(records) == nodes
    assert records[0]["variables"]["MASTER_ADDR"] == records[0]["host"]


def test_open_mpi_4_without_a_usable_libpmix(cluster, tmp_path):
    train = shlex.join(train_command(tmp_path))
    cluster.run(f"{OPEN_MPI} -H node03,node01 -n 2 env PMIX_MCA_ptl=none {train}")
    assert_one_job(records_in(tmp_path), 2)


def work_on_as_rank_1(leave):
    if distinit.init().rank == 1:
        distinit.shutdown()
        time.sleep(4)
        print("worked on")
    else:
        leave()


@pytest.mark.parametrize(
    ("launcher", "leaving"),
    [
        (f"{OPEN_MPI} -H node02:2,node01:1 -n 3", carry_on),
        (f"{MPICH_BY_SSH} -hosts node02:2,node01:1 -n 3", carry_on),
        (f"{MPICH_BY_SSH} -hosts node02:2,node01:1 -n 3", partial(os_exit, 0)),
    ],
    ids=["Open MPI", "MPICH", "MPICH and os._exit"],
)
def test_a_rank_works_on_after_its_neighbour_has_left(cluster, launcher, leaving):
    script = shlex.join(python(work_on_as_rank_1, leaving))
    assert "worked on" in cluster.run(f"{launcher} {script}")


ASK_HYDRA = shlex.join(python(internals.print_rank_0s_host_from_hydra))


def test_a_wrapper_whose_programs_have_both_asked_hydra_signs_off_once(cluster):
    script = shlex.quote(f"{ASK_HYDRA} && sleep 1 && {ASK_HYDRA} && sleep $((2 * PMI_RANK)) && echo ended")
    assert cluster.run(f"{MPICH_BY_SSH} -hosts node02:2 -n 2 sh -c {script}").count("ended") == 2


def start_and_end_mpi():
    mpi = ctypes.CDLL("libmpich.so.12")
    assert mpi.MPI_Init(None, None) == mpi.MPI_Finalize() == 0


def test_hydra_can_be_asked_twice_and_still_start_mpi(cluster, tmp_path):
    commands = [ASK_HYDRA, ASK_HYDRA, shlex.join(python(start_and_end_mpi))]
    script = shlex.quote(" && ".join(commands))
    assert (
        cluster.run(f"UCX_TLS=tcp {MPICH_BY_SSH} -hosts node02,node01 -n 2 sh -c {script}").count("node02")
        == 4
    )
