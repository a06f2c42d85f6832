from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import detect
from lightning_distinit.launch.ports import port_for_step, with_spares
from lightning_distinit.launch.process import Process, Task
from tests.launch.recordings import RECORDINGS, environment, process_of


def read(name, task=0, process=None, **changes):
    return detect(environment(name, task, **changes), process or Process())


def test_an_empty_environment_is_one_process():
    launch = detect({}, Process())
    assert (launch.launcher, launch.rank, launch.world_size, launch.num_nodes) == ("none", 0, 1, 1)


def test_bare_variables_leave_open_what_they_do_not_say():
    launch = detect({"RANK": "3", "WORLD_SIZE": "4"}, Process())
    assert (launch.launcher, launch.rank, launch.world_size) == ("torchrun", 3, 4)
    assert {launch.local_rank, launch.num_nodes, launch.main_address, launch.main_port} == {None}


def test_bare_variables_copied_from_slurm_get_the_rest_from_it():
    launch = read("srun_cyclic", 3, RANK=3, WORLD_SIZE=4)
    assert (launch.launcher, launch.local_rank, launch.main_address) == ("torchrun", 1, "node01")


def test_rank_exported_by_the_batch_script_does_not_make_every_task_rank_0():
    env = environment("srun_n4", 3, RANK=0, WORLD_SIZE=4, MASTER_PORT=1234)
    launch = detect(env, Process(pid=9, task=Task(9, environ=env)))
    assert (launch.launcher, launch.rank, launch.main_port, launch.warnings) == ("slurm", 3, 1234, ())


@pytest.mark.parametrize("name", ["srun_n4", "openmpi4_multinode", "mpich_multinode"])
def test_a_leftover_world_of_one_does_not_make_copies(name):
    launch = read(name, 3, RANK=0, WORLD_SIZE=1)
    assert (launch.rank, launch.world_size) == (3, 4)
    assert "WORLD_SIZE=1 are ignored" in launch.warnings[0]


@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_torchrun_of_its_own_on_each_task_gets_a_warning(size):
    launch = read("srun_torchrun", 0, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_WORLD_SIZE=1)
    assert "independent copies" in launch.warnings[0]


def test_variables_from_sruns_mpi_plugins_are_no_other_launcher():
    assert read("srun_n4", 3, PALS_RANKID=3, PALS_LOCAL_SIZE=2, PMIX_RANK=3).launcher == "slurm"


@pytest.mark.parametrize("step", [-5, -6, 4294967291])
def test_reserved_step_ids_are_no_steps(step):
    assert read("salloc_interactive_step", SLURM_STEP_ID=step).launcher == "none"


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("bash -l", "none"),
        ("singularity shell a.sif", "none"),
        ("bash run.sh", "slurm"),
        ("sh -c x", "slurm"),
    ],
)
def test_under_pty_with_one_task_a_node_the_command_decides(command, launcher):
    task = Task(8, command=tuple(command.split()), reads_terminal=True)
    assert read("step_subset", process=Process(pid=9, task=task), SLURM_PTY_PORT=1).launcher == launcher


def test_an_outer_torchruns_address_is_not_the_users():
    launch = read("srun_from_torchrun", process=process_of("srun_from_torchrun"))
    assert launch.main_port != 41693
    assert {"MASTER_ADDR", "RANK", "TORCHELASTIC_USE_AGENT_STORE"} <= set(launch.ignored)


@pytest.mark.parametrize("outer", ["torchrun", "openmpi4", "mpich"])
def test_a_batch_job_submitted_by_a_rank_is_no_rank(outer):
    env = environment(outer, 1) | environment("sbatch_no_srun")
    assert detect(env, Process(pid=9, task=Task(8, "slurm_script", environ=env))).launcher == "none"


@pytest.mark.parametrize("task", [Task(8, "slurm_script"), Task(9, "python", "slurmstepd: [7.batch]")])
def test_a_batch_script_that_inherited_a_large_step_is_no_rank(task):
    assert read("srun_n4", process=Process(pid=9, task=task)).launcher == "none"


@pytest.mark.parametrize(
    "task", [Task(9, reads_terminal=True), Task(8, reads_terminal=True, has_identical_sibling=True)]
)
def test_a_program_run_on_every_task_under_pty_is_a_rank(task):
    assert read("srun_pty_n2", process=Process(pid=9, task=task)).launcher == "slurm"


@pytest.mark.parametrize("word", ["HET", "PACK"])
def test_a_heterogeneous_step_starts_at_its_first_component(word):
    # srun -w node02 -n2 : -w node01 -n1, as Slurm 22.05 describes it: the list and its counts are sorted.
    groups = {f"SLURM_JOB_NODELIST_PACK_GROUP_{n}": None for n in (0, 1)}
    groups |= {f"SLURM_JOB_NODELIST_{word}_GROUP_0": "node02", f"SLURM_JOB_NODELIST_{word}_GROUP_1": "node01"}
    launch = read("hetjob", 1, SLURM_STEP_NUM_TASKS=3, SLURM_STEP_TASKS_PER_NODE="1,2", **groups)
    assert (launch.main_address, launch.local_rank, launch.local_world_size) == ("node02", 1, 2)


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("node02\nnode01\n", "node02"),
        ("# racks\r\n\r\n  node02*2 # first\r\nnode01\r\n", "node02"),
        ("node02,node01", "node02"),
        ("node[02,01]\n", "node02"),
        ("elsewhere\n", None),
        ("node[\n", None),
        ("", None),
        (None, None),
    ],
)
def test_the_host_file_names_rank_0s_host(text, host):
    assert read("srun_arbitrary", process=Process(hostfile=text)).main_address == host


@pytest.mark.parametrize(
    "name", ["srun_n4", "srun_arbitrary", "openmpi5_multinode", "mpich", "sbatch_no_srun"]
)
def test_the_users_address_and_port_win(name):
    launch = read(name, MASTER_ADDR="fd00::1", MASTER_PORT=" 777 ")
    assert (launch.main_address, launch.main_port, launch.port_is_ours, launch.hosts) == (
        "fd00::1",
        777,
        False,
        "",
    )


def test_open_mpi_4s_daemon_list_gives_hosts_to_search():
    assert read("openmpi4_multinode", 3).hosts == "login,node[02,01]"


@pytest.mark.parametrize(("forced", "rank", "size"), [("slurm", 1, 2), ("Torchrun", 3, 4), ("none", 0, 1)])
def test_a_launcher_can_be_forced(forced, rank, size):
    launch = read("srun_torchrun", 3, DISTINIT_LAUNCHER=forced)
    assert (launch.launcher, launch.rank, launch.world_size) == (forced.lower(), rank, size)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("torchrun", {"RANK": "two"}, "RANK='two' is not a whole number"),
        ("torchrun", {"RANK": "-1"}, "RANK='-1'"),
        ("torchrun", {"RANK": 2}, "RANK='2' is not below WORLD_SIZE=2"),
        ("torchrun", {"WORLD_SIZE": 0}, "WORLD_SIZE='0'"),
        ("torchrun", {"LOCAL_RANK": 5}, "LOCAL_RANK='5' is not below LOCAL_WORLD_SIZE=2"),
        ("torchrun", {"MASTER_PORT": 70000}, "MASTER_PORT='70000' is not a whole number from 1 to 65535"),
        ("torchrun", {"MASTER_ADDR": "node01:29500"}, "MASTER_ADDR='node01:29500'.*no port"),
        ("torchrun", {"MASTER_ADDR": "node[01-02]"}, "MASTER_ADDR=.*not one host"),
        (
            "torchrun",
            {"DISTINIT_LAUNCHER": "pbs"},
            "DISTINIT_LAUNCHER='pbs'.*torchrun, submitit, jsrun, openmpi, hydra, .*slurm, .*none",
        ),
        ("torchrun", {"DISTINIT_LAUNCHER": "slurm"}, "SLURM_PROCID is not set"),
        ("srun_n4", {"SLURM_STEP_NODELIST": "node[1-"}, r"SLURM_STEP_NODELIST='node\[1-'.*MASTER_ADDR"),
        ("srun_n4", {"SLURM_STEP_TASKS_PER_NODE": "2(x"}, "SLURM_STEP_TASKS_PER_NODE="),
        ("srun_n4", {"SLURM_LOCALID": 2}, "SLURM_LOCALID='2'"),
        ("srun_n4", {"SLURM_PROCID": 1, "SLURM_STEP_ID": None}, "SLURM_STEP_ID is not set"),
        ("mpich", {"PMI_RANK": None, "PMI_SIZE": None, "PMI_ID": 0}, "without -pmi-port"),
        ("mpich", {"MPI_LOCALRANKID": None}, "PMI_SIZE='2'.*DISTINIT_LAUNCHER=none"),
        ("salloc_shell", {"JSM_NAMESPACE_SIZE": 4}, "JSM_NAMESPACE_RANK is not set"),
    ],
)
def test_bad_input_is_named_with_its_value(name, changes, message):
    with pytest.raises(LaunchError, match=message):
        read(name, **changes)


@given(st.sampled_from(sorted(RECORDINGS)), st.data())
def test_any_damage_gives_a_sound_launch_or_a_launch_error(name, data):
    names = st.sampled_from([*environment(name), "RANK", "WORLD_SIZE", "LOCAL_RANK", "DISTINIT_EXPORTED"])
    changes = data.draw(
        st.dictionaries(names, st.none() | st.integers(-1, 5) | st.text(max_size=6), max_size=6)
    )
    try:
        launch = read(name, process=replace(process_of(name), hostfile=data.draw(st.text())), **changes)
    except LaunchError:
        return
    assert 0 <= launch.rank < launch.world_size


@given(st.integers(1, 67_108_863), st.integers(0, 138), st.integers(0, 138), st.integers(0, 138))
def test_nearby_jobs_and_steps_never_share_a_port(job, later, step, other_step):
    port = port_for_step(job, step)
    assert (port == port_for_step(job + later, other_step)) == ((later, step) == (0, other_step))
    assert all(10_000 <= spare < 29_400 for spare in with_spares(port))
    assert with_spares(port)[0] == port
