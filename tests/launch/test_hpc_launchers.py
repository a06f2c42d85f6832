"""jsrun, Cray PALS, submitit, AWS Batch, and the order of nodes in newer Slurm."""

import ctypes
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import detect
from lightning_distinit.launch.process import Ancestor, Process, Task, inspect_process
from tests.launch.recordings import environment
from tests.launch.sources import Header, apinfo, aws_batch, jsrun, pals
from tests.support import platforms

RANKFILE = "batch1\n" + "a01\n" * 3 + "a02\n" * 3


def text(environ):
    return {name: str(value) for name, value in environ.items() if value is not None}


def read(environ, process=None, **facts):
    return detect(text(environ), process or Process(**facts))


def place(launch):
    sizes = (launch.world_size, launch.local_world_size, launch.num_nodes)
    return launch.launcher, (launch.rank, launch.local_rank, launch.node_rank), sizes


def test_jsrun_looks_for_rank_0_on_the_compute_nodes_first():
    launch = read(jsrun(3, 2), rankfile=RANKFILE)
    assert place(launch) == ("jsrun", (3, 1, None), (4, 2, None))
    assert (launch.main_address, launch.hosts, launch.needs_rendezvous) == ("a01", "a01,a02,batch1", True)
    assert launch.job != read(jsrun(3, 2) | {"PMIX_NAMESPACE": "2"}, rankfile=RANKFILE).job


def test_a_jsrun_step_on_one_node_does_not_take_the_jobs_first_host():
    launch = read(jsrun(1, 1), rankfile=RANKFILE)
    assert (launch.num_nodes, launch.main_address) == (1, None)


@pytest.mark.parametrize(("parent", "launcher"), [("bash", "jsrun"), ("orted", "openmpi")])
def test_open_mpis_variables_under_jsrun_are_jsruns_unless_mpirun_runs(parent, launcher):
    environ = jsrun(1, 1) | {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}
    assert read(environ, ancestors=(Ancestor(9, parent),)).launcher == launcher


@pytest.mark.parametrize("version", [1, 5])
def test_pals_reads_an_uneven_layout_that_does_not_start_on_the_first_host(version):
    data = apinfo(["idle", "b", "a"], [2, 1, 2], version)
    launches = [read(pals(rank), apinfo=data) for rank in range(3)]
    assert [place(launch) for launch in launches] == [
        ("pals", (0, 0, 0), (3, 2, 2)),
        ("pals", (1, 0, 1), (3, 1, 2)),
        ("pals", (2, 1, 0), (3, 2, 2)),
    ]
    assert {(launch.main_address, launch.most_ranks_per_node) for launch in launches} == {("a", 2)}


def test_pals_without_its_file_needs_pmi_size():
    assert place(read(pals(3, PMI_SIZE=4, PALS_LOCAL_RANKID=1))) == ("pals", (3, 1, None), (4, None, None))
    with pytest.raises(LaunchError, match=r"PALS_RANKID='3'.*PALS_APINFO.*Mount"):
        read(pals(3))


@given(st.integers(0, ctypes.sizeof(Header) + 200), st.binary(min_size=1, max_size=8), st.booleans())
def test_a_damaged_apinfo_file_gives_a_sound_launch_or_a_launch_error(position, noise, is_cut):
    data = apinfo(["a", "b"], [0, 0, 1, 1])
    data = data[:position] if is_cut else data[:position] + noise + data[position + len(noise) :]
    try:
        launch = read(pals(1), apinfo=data)
    except LaunchError:
        return
    assert launch.local_rank < launch.local_world_size <= launch.world_size


def test_the_launchers_files_are_read_and_a_missing_one_is_no_error(tmp_path):
    (tmp_path / "ranks").write_text(RANKFILE)
    (tmp_path / "apinfo").write_bytes(b"\x05\xff")
    names = {"LSB_DJOB_RANKFILE": tmp_path / "ranks", "PALS_APINFO": tmp_path / "apinfo"}
    process = inspect_process(text(jsrun(0, 2) | names))
    assert (process.rankfile, process.apinfo) == (RANKFILE, b"\x05\xff")
    assert inspect_process(text({"PALS_APINFO": tmp_path / "absent"})).apinfo is None


@pytest.mark.parametrize(
    ("environ", "launcher"),
    [
        (environment("srun_n4", 3) | pals(3, PALS_APID="7.0"), "slurm"),
        (environment("sbatch_no_srun") | pals(3, PALS_APID="7.0"), "none"),
        (environment("sbatch_no_srun") | pals(3), "pals"),
        ({"FLUX_JOB_ID": "f1", "FLUX_JOB_SIZE": 4, "FLUX_TASK_RANK": 3} | pals(3), "flux"),
        (pals(1) | environment("srun_torchrun", 3), "torchrun"),
    ],
)
def test_other_launchers_that_set_the_variables_of_pals_win(environ, launcher):
    assert read(environ, apinfo=apinfo(["a", "b"], [0, 0, 1, 1])).launcher == launcher


@pytest.mark.parametrize(
    "environ",
    [
        jsrun(0, 1) | {"JSM_NAMESPACE_SIZE": 1},
        pals(0),
        environment("submitit_local", SUBMITIT_LOCAL_NTASKS=1),
        environment("submitit_local", SUBMITIT_LOCAL_GLOBALID=None),
    ],
)
def test_one_task_leaves_the_ranks_to_lightning(environ):
    assert read(environ, apinfo=apinfo(["a"], [0])).launcher == read(environ).launcher == "none"


@pytest.mark.parametrize("environ", [jsrun(1, 1), pals(1), environment("submitit_local", 1)])
def test_independent_copies_keep_the_variables_that_the_launchers_libraries_read(environ):
    launch = read(environ | {"DISTINIT_LAUNCHER": "none"})
    assert (launch.launcher, launch.world_size, launch.ignored) == ("none", 1, ())


@pytest.mark.parametrize(("is_inherited", "launcher"), [(True, "slurm"), (False, "submitit")])
def test_the_inner_one_of_submitit_and_slurm_wins(is_inherited, launcher):
    environ = environment("srun_n4", 3) | environment("submitit_local")
    task = Task(8, environ=environ if is_inherited else environment("srun_n4", 3))
    assert read(environ, pid=9, task=task).launcher == launcher


@pytest.mark.parametrize(("main", "node_ranks"), [(0, [0, 1, 2]), (2, [1, 2, 0])])
def test_rank_0_is_on_the_main_node_of_aws_batch(main, node_ranks):
    launches = [read(aws_batch(index, 3, "10.0.0.5", main)) for index in range(3)]
    assert [launch.node_rank for launch in launches] == node_ranks
    assert {(one.launcher, one.per_node, one.num_nodes, one.main_port) for one in launches} == {
        ("awsbatch", True, 3, 29500)
    }
    assert [one.main_address for one in launches] == ["10.0.0.5" if n else "127.0.0.1" for n in node_ranks]


def test_an_aws_batch_job_of_one_container_is_no_platform():
    assert read({"AWS_BATCH_JOB_ID": "a:3", "AWS_BATCH_JOB_ARRAY_INDEX": 3}).launcher == "none"


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (aws_batch(3, 3, "a"), "AWS_BATCH_JOB_NODE_INDEX='3' is not below AWS_BATCH_JOB_NUM_NODES=3"),
        (aws_batch(1, 3, None), "MASTER_ADDR is not set.*3 nodes"),
        (jsrun(4, 2), "JSM_NAMESPACE_RANK='4' is not below JSM_NAMESPACE_SIZE=4"),
        (pals(2), "PALS_RANKID='2' is not below the 2 ranks in PALS_APINFO"),
        (environment("submitit_local", SUBMITIT_LOCAL_GLOBALID="x"), "SUBMITIT_LOCAL_GLOBALID='x'"),
    ],
)
def test_bad_input_is_named_with_its_value(environ, message):
    with pytest.raises(LaunchError, match=message):
        read(environ, apinfo=apinfo(["a"], [0, 0]))


def by_topology(node, rank, **changes):
    """A task of a step with one task on each of three nodes."""
    sizes = {"SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_NUM_NODES": 3, "SLURM_STEP_TASKS_PER_NODE": "1(x3)"}
    own = {"SLURM_NODEID": node, "SLURM_PROCID": rank, "SLURM_GTIDS": rank, "SLURM_STEP_NODELIST": "n[1-3]"}
    return environment("srun_n4", **sizes, **own, **changes)


def test_when_slurm_puts_rank_0_on_a_later_node_every_rank_joins_the_rendezvous():
    launches = [read(by_topology(node, rank)) for node, rank in enumerate([2, 0, 1])]
    assert [launch.main_address for launch in launches] == [None, "n2", "n1"]
    assert all(launch.needs_rendezvous and launch.hosts == "n[1-3]" for launch in launches)


@pytest.mark.parametrize(("address", "hosts"), [("n1", "n[1-3]"), ("n2", ""), ("n1-ib", "")])
def test_an_address_that_is_only_the_steps_first_node_does_not_end_the_search(address, hosts):
    for node, rank in enumerate([2, 0, 1]):
        launch = read(by_topology(node, rank, MASTER_ADDR=address))
        assert (launch.main_address, launch.hosts, launch.needs_rendezvous) == (address, hosts, bool(hosts))


@pytest.mark.parametrize("name", ["torchrun", "jobname_bash", "sbatch_no_srun"])
def test_a_certain_address_needs_no_rendezvous(name):
    assert not read(environment(name)).needs_rendezvous


@pytest.mark.parametrize(("is_set_by_platform", "launcher"), [(True, "skypilot"), (False, "slurm")])
def test_skypilots_own_srun_starts_nodes_and_the_users_srun_starts_ranks(is_set_by_platform, launcher):
    step = by_topology(1, 1)
    environ = text(step | platforms.skypilot(1, 3, "main", 1))
    process = Process(pid=9, task=Task(8, environ=step if is_set_by_platform else environ))
    assert (read(environ, process).launcher, read(environ, process).node_rank) == (launcher, 1)
    assert read(environ, replace(process, task=None)).launcher == "slurm"


def test_skypilot_with_the_steps_variables_removed_starts_nodes():
    launch = read({"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 3} | platforms.skypilot(1, 3, "main", 1))
    assert (launch.launcher, launch.per_node, launch.warnings) == ("skypilot", True, ())


@pytest.mark.parametrize(
    ("environ", "source"),
    [
        (environment("srun_n4"), "derived from the job's id"),
        (environment("srun_n4", MASTER_PORT=1234), "from MASTER_PORT"),
        (environment("mpich"), "derived from the job's id"),
        (platforms.kubeflow_trainjob(0, 2, "a", 1), "from PET_MASTER_PORT"),
        (platforms.sagemaker(0, 2, "a", 1), "from SM_MASTER_PORT"),
        (platforms.sagemaker(0, 2, "a", None), "the default on SageMaker"),
        (platforms.vertex(0, 2, "a", 1), "from CLUSTER_SPEC"),
        (platforms.skypilot(0, 2, "a", 1), "derived from SKYPILOT_TASK_ID"),
        (aws_batch(0, 2, "a"), "the default on AWS Batch"),
        (aws_batch(0, 1, "a"), "one that was free a moment ago"),
        ({}, "one that was free a moment ago"),
    ],
)
def test_a_launch_says_where_its_port_came_from(environ, source):
    assert read(environ).port_source == source
