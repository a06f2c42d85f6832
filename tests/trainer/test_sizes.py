"""devices and num_nodes: taken from the launch, or checked against it."""

import os
import re

import pytest
from lightning.fabric import Fabric

from lightning_distinit import SlurmAutoEnv, fabric
from tests.launch.recordings import environment
from tests.support.fake_cuda import Driver
from tests.support.forked import attempt, bare_ranks, slurm_ranks, succeed, values
from tests.support.jobs import assert_one_job
from tests.support.model import Witness, fit, loader, make_trainer
from tests.support.processes import free_port


def sizes(arguments):
    trainer = make_trainer(**arguments)
    return trainer.global_rank, trainer.world_size, trainer.num_nodes, trainer.num_devices


def mpi_ranks(*local_sizes):
    places = [(local, size) for size in local_sizes for local in range(size)]
    common = {"OMPI_COMM_WORLD_SIZE": len(places), "PMIX_NAMESPACE": free_port()}
    names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return [common | dict(zip(names, (rank, *place), strict=True)) for rank, place in enumerate(places)]


@pytest.mark.parametrize(
    ("name", "task", "arguments", "expected"),
    [
        ("srun_n4", 3, {}, (3, 4, 2, 2)),
        ("srun_n4", 3, {"devices": 1}, (3, 4, 2, 2)),
        ("srun_n4", 3, {"devices": 2, "num_nodes": 2}, (3, 4, 2, 2)),
        ("srun_uneven_n3", 2, {"devices": 2}, (2, 3, 2, 1)),
        ("step_subset", 1, {"plugin": False}, (1, 2, 2, 1)),
        ("jobname_bash", 1, {"plugin": False}, (1, 2, 1, 2)),
        ("mpich_multinode", 3, {"plugin": False}, (3, 4, 2, 2)),
        ("sbatch_no_srun", 0, {"plugin": False}, (0, 1, 1, 1)),
        ("sbatch_ntasks1_srun", 0, {"devices": 2}, (0, 2, 1, 2)),
        ("sbatch_no_srun", 0, {"devices": 2, "num_nodes": 2}, (0, 4, 2, 2)),
        ("sbatch_no_srun", 0, {"devices": 2, "num_nodes": 2, "strategy": "ddp"}, (0, 4, 2, 2)),
    ],
)
def test_a_new_trainer_knows_its_sizes_without_contacting_anyone(name, task, arguments, expected):
    assert values(sizes, [environment(name, task)], arguments) == [expected]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("srun_n4", {"devices": 3}, "devices=3, but slurm started 2 ranks per node.*--ntasks-per-node=3"),
        ("srun_n4", {"num_nodes": 3}, "num_nodes=3, but slurm started ranks on 2 nodes.*--nodes=3"),
        ("torchrun", {"devices": 4}, "devices=4, but torchrun started 2.*--nproc-per-node=4"),
        ("openmpi4", {"num_nodes": 2}, "num_nodes=2, but openmpi started ranks on 1 node"),
        ("sbatch_no_srun_2nodes", {"num_nodes": 2}, "num_nodes=2, but .* 1 node.*srun --nodes=2"),
        ("sbatch_no_srun_2nodes", {"num_nodes": 2, "strategy": "ddp"}, "num_nodes=2, but .* 1 node.*srun"),
        (
            "accelerate_launch_cpu",
            {"devices": 2, "num_nodes": 2, "NODE_RANK": 2},
            "NODE_RANK='2'.*num_nodes=2",
        ),
        ("accelerate_launch_cpu", {"LOCAL_RANK": 1, "WORLD_SIZE": 2}, "WORLD_SIZE='2'.*devices=1"),
        ("srun_n4", {"strategy": "ddp", "devices": 2}, "4 ranks on 2 nodes.*num_nodes=1.*set num_nodes=2"),
        ("srun_n4", {"strategy": "ddp", "num_nodes": 4}, "set num_nodes=2 and devices=2"),
        ("srun_uneven_n3", {"strategy": "ddp", "devices": 2, "num_nodes": 2}, "AffinityDDPStrategy"),
        ("torchrun", {"strategy": "ddp_spawn", "devices": 2}, "already started the ranks"),
        ("srun_n4", {"strategy": "auto"}, "SingleDeviceStrategy.*independent copy.*num_nodes"),
    ],
)
def test_what_contradicts_the_launch_stops_before_training(name, arguments, message):
    variables = {key: value for key, value in arguments.items() if key.isupper()}
    arguments = {key: value for key, value in arguments.items() if not key.isupper()}
    (outcome,) = attempt(fit, [environment(name, **variables)], arguments)
    assert re.match(f"LaunchError: .*{message}", outcome.error)


def build_and_fit_two_nodes(strategy, late_variables=None):
    model, trainer = Witness(), make_trainer(strategy, num_nodes=2)
    print(f"built for {trainer.world_size} ranks")
    os.environ.update((late_variables or {}).get(os.environ.get("NODE"), {}))
    trainer.fit(model, loader())
    return model.record


@pytest.mark.parametrize("strategy", [{}, {"start_method": "fork"}, "ddp", "ddp_fork"], ids=str)
def test_two_nodes_off_the_cluster_are_refused_only_when_the_run_starts(strategy):
    (outcome,) = attempt(build_and_fit_two_nodes, [{}], strategy)
    assert "built for 2 ranks" in outcome.output
    assert outcome.error.startswith("LaunchError: num_nodes=2, but this process was started on 1 node")


@pytest.mark.parametrize("strategy", [{}, "ddp"], ids=str)
def test_the_script_may_number_its_node_after_building_the_trainer(strategy):
    address = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port())}
    late = {node: address | {"NODE_RANK": node} for node in "01"}
    records = values(build_and_fit_two_nodes, [{"NODE": node} for node in "01"], strategy, late)
    assert_one_job(records, 2)
    assert records[1]["variables"]["MASTER_ADDR"] == "localhost"


def ask_for_two_gpus_of_one(arguments):
    Driver().install()
    if arguments is None:
        Fabric(accelerator="cuda", devices=2, strategy=fabric.AffinityDDPStrategy())
    make_trainer(accelerator="cuda", devices=2, **arguments)


@pytest.mark.parametrize("arguments", [{}, {"plugin": False}, {"strategy": "ddp"}, None], ids=str)
def test_lightnings_refusal_of_gpus_that_slurm_has_hidden_gets_a_hint(arguments):
    (outcome,) = attempt(ask_for_two_gpus_of_one, [environment("gpus_per_task")], arguments)
    assert re.match(
        r"(?s)MisconfigurationException: You requested gpu.*--gpus-per-task.*Leave devices out", outcome.error
    )


def test_a_machine_that_has_too_few_gpus_gets_no_such_hint():
    (outcome,) = attempt(ask_for_two_gpus_of_one, [{"CUDA_VISIBLE_DEVICES": 0}], {})
    assert outcome.error.endswith("But your machine only has: [0]")


def fabric_with_the_plugin_alone(after_training=False):
    if after_training:
        fit()
    return Fabric(accelerator="cpu", plugins=[SlurmAutoEnv()]).world_size


def test_fabric_with_the_plugin_alone_refuses_to_run_as_copies():
    for outcome in attempt(fabric_with_the_plugin_alone, slurm_ranks(2)):
        assert re.match(
            "LaunchError: slurm started 2 ranks.*SingleDeviceStrategy.*independent copy", outcome.error
        )


@pytest.mark.parametrize(
    ("ranks", "after_training"),
    [([{}], False), (slurm_ranks(2, DISTINIT_LAUNCHER="none"), False), (slurm_ranks(2), True)],
    ids=["alone", "copies on purpose", "after training together"],
)
def test_fabric_may_use_one_device_where_that_is_meant(ranks, after_training):
    assert values(fabric_with_the_plugin_alone, ranks, after_training) == [1] * len(ranks)


def one_device_in_a_launch_with_a_warning(is_fabric):
    return fabric_with_the_plugin_alone() if is_fabric else make_trainer("auto").test(Witness(), loader())


@pytest.mark.parametrize("is_fabric", [True, False])
def test_a_sign_of_copies_is_reported_with_a_one_device_strategy_too(is_fabric):
    """Each of two tasks has started a torchrun of its own."""
    torchrun = {
        "RANK": 0,
        "WORLD_SIZE": 1,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
        "TORCHELASTIC_RUN_ID": "a",
    }
    (outcome,) = succeed(one_device_in_a_launch_with_a_warning, slurm_ranks(2, **torchrun)[:1], is_fabric)
    assert outcome.output.count("they train as independent copies") == 1


def test_an_exported_address_does_not_make_a_batch_script_two_nodes():
    env = environment("sbatch_no_srun_2nodes", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    assert "srun --nodes=2" in attempt(fit, [env], {"num_nodes": 2})[0].error


def test_a_batch_script_that_leaves_nodes_idle_trains_with_one_warning():
    (outcome,) = succeed(fit, [environment("sbatch_no_srun_2nodes")])
    assert outcome.output.count("The Slurm job has 2 nodes") == 1


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (slurm_ranks(2, 1), {}),
        (slurm_ranks(2), {"strategy": {"start_method": "spawn"}}),
        (slurm_ranks(2, 2), {"strategy": "ddp", "devices": 2, "num_nodes": 2}),
        (mpi_ranks(2), {}),
        (mpi_ranks(2), {"strategy": "ddp", "devices": 2}),
        (bare_ranks(3, LOCAL_RANK="", LOCAL_WORLD_SIZE=""), {}),
        (bare_ranks(2, LOCAL_RANK="", LOCAL_WORLD_SIZE=""), {"strategy": "ddp", "devices": 2}),
        ([{"RANK": 0, "WORLD_SIZE": 1}], {}),
        ([{}], {}),
    ],
    ids=["uneven", "spawn", "stock", "mpi", "mpi stock", "bare", "bare stock", "bare alone", "alone"],
)
def test_the_ranks_form_one_job(ranks, arguments):
    assert_one_job(values(fit, ranks, arguments), len(ranks))


def test_what_only_the_peers_can_refute_stops_every_rank():
    for outcome in attempt(fit, bare_ranks(2, LOCAL_WORLD_SIZE=""), {"devices": 3}):
        assert "devices=3, but torchrun started 2 ranks" in outcome.error


def test_a_number_that_suits_only_some_nodes_stops_every_rank():
    for outcome in attempt(fit, slurm_ranks(3, 2), {"devices": 2}):
        assert "devices=2, but slurm started up to 3 ranks" in outcome.error


@pytest.mark.parametrize("env", [{"LOCAL_RANK": 0}, {"NODE_RANK": 0, "WORLD_SIZE": 1}])
def test_a_platforms_leftovers_do_not_stop_lightning_from_starting_ranks(env):
    assert values(would_start_ranks, [env]) == [True]


def would_start_ranks():
    return not make_trainer(devices=2).strategy.cluster_environment.creates_processes_externally


def evaluate_on_one_device_after_training():
    model = Witness()
    trainer = make_trainer()
    trainer.fit(model, loader())
    return make_trainer("auto").test(model, loader(), verbose=False)


def test_one_device_may_evaluate_after_all_have_trained():
    assert values(evaluate_on_one_device_after_training, slurm_ranks(2)) == [[{"samples": 24}]] * 2
