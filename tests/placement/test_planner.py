"""The planner, on recorded and generated machines."""

import json
import re
from itertools import combinations
from random import Random

import pytest

from lightning_distinit.placement.advice import advise
from lightning_distinit.placement.machine_file import read_machine
from lightning_distinit.placement.planner import RankResources, loader_cpus, plan, thread_count
from tests.placement import machines
from tests.placement.machines import RECORDED, add_gpu, all_cpus, build, cpu_set, path_of
from tests.placement.rules import broken_rules


@pytest.fixture
def load(tmp_path):
    def load(document):
        (tmp_path / "machine.json").write_text(json.dumps(document))
        return read_machine(tmp_path / "machine.json")

    return load


def recorded(name):
    return read_machine(path_of(name))


def resources_for(machine, gpus, allowed=None):
    """``allowed`` is one set for all ranks, or a list with one for each."""
    masks = allowed if isinstance(allowed, list) else [allowed or machine.cpus] * len(gpus)
    return [
        RankResources(rank, None if gpu is None else machine.gpus[gpu].pci, frozenset(mask))
        for rank, (gpu, mask) in enumerate(zip(gpus, masks, strict=True))
    ]


def cpus_for(machine, gpus, allowed=None, affinity="exclusive"):
    return [binding.cpus for binding in plan(machine, resources_for(machine, gpus, allowed), affinity)]


def broken(document, machine, gpus, allowed):
    bindings = plan(machine, resources_for(machine, gpus, allowed))
    return broken_rules(document, gpus, allowed, [(binding.cpus, binding.numa) for binding in bindings])


def spanned(groups, cpus):
    return sum(not group.isdisjoint(cpus) for group in groups)


@pytest.mark.parametrize("name", RECORDED)
def test_the_rules_hold_on_recorded_machines(name):
    document, machine = RECORDED[name], recorded(name)
    failures = {
        (job, allocation): rules
        for job, gpus in machines.jobs(document).items()
        for allocation, allowed in machines.allocations(document).items()
        if (rules := broken(document, machine, gpus, allowed))
    }
    assert not failures


@pytest.mark.parametrize("seed", range(4))
def test_the_rules_hold_on_generated_machines(seed, load):
    random = Random(seed)
    for _ in range(60):
        document = machines.random_machine(random)
        machine = load(document)
        for _ in range(6):
            gpus, allowed = (
                machines.random_job(random, document),
                machines.random_allocation(random, document),
            )
            assert not broken(document, machine, gpus, allowed), (document, gpus, allowed)


def test_the_rules_hold_for_1024_cpus_and_16_gpus(load):
    document = build(sockets=4, nodes=4, caches=4, cores=8, threads=2)
    for gpu in range(16):
        add_gpu(document, gpu | 1)
    assert not broken(document, load(document), list(range(16)), all_cpus(document))


@pytest.mark.parametrize(
    ("rule", "first", "second", "memory"),
    [
        (1, "0-5,9", "6-7", [0, 1]),
        (2, "0-4", "4-7", [0, 1]),
        (3, "0-2,4,8", "3,5-7", [0, 1]),
        (4, "0,4", "1-3,5-7", [0, 1]),
        (5, "4-5", "6-7", [1]),
        (6, "0-1,4-5", "2-3,6-7", [1]),
        (6, "0-1,4-5", "2-3,6-7", [0, 1, 4]),
    ],
)
def test_the_checker_sees_each_rule_broken(rule, first, second, memory):
    document = build(sockets=2, nodes=2, caches=1, cores=4, threads=1)
    document["numa"]["4"] = ""
    add_gpu(document, 1)
    add_gpu(document, 1)

    def check(*bindings):
        return broken_rules(document, [0, 1], all_cpus(document) - {9}, bindings)

    assert check((cpu_set("0-1,4-5"), [0, 1]), (cpu_set("2-3,6-7"), [0, 1])) == []
    assert rule in check((cpu_set(first), memory), (cpu_set(second), [0, 1]))


def test_ranks_that_the_launcher_bound_stay_inside_and_share_only_when_they_must(load):
    random = Random(0)
    for _ in range(300):
        document = machines.random_machine(random)
        for gpu in document["gpus"]:  # Also GPUs on node -1 beside placed ones, and overlapping CPUs.
            if random.random() < 0.2:
                gpu["numa"] = -1
            elif random.random() < 0.2:
                gpu["cpus"] = machines.cpu_list(machines.random_allocation(random, document))
        machine = load(document)
        gpus = machines.random_job(random, document)[:6]
        masks = [machines.random_allocation(random, document) for _ in range(3)]
        masks = [random.choice(masks) for _ in gpus]
        bindings = cpus_for(machine, gpus, masks)

        assert all(cpus and cpus <= mask for cpus, mask in zip(bindings, masks, strict=True))
        groups = (group for size in range(len(masks)) for group in combinations(masks, size + 1))
        if all(spanned(machine.cores, set().union(*group)) >= len(group) for group in groups):
            assert all(spanned(bindings, core) <= 1 for core in machine.cores)


def test_disjoint_local_masks_are_kept_whole():
    machine = recorded("dgx-h100")
    masks = [set().union(*machine.cores[start : start + 6]) for start in (0, 6, 12, 56)]
    assert cpus_for(machine, [0, 1, 2, 7], masks) == masks


def test_ranks_confined_to_one_core_take_nothing_from_the_other_ranks():
    machine = recorded("adroit-interleaved")
    assert cpus_for(machine, [0, 0, 1], [{0}, {0}, {0, 2, 4}]) == [{0}, {0}, {2, 4}]


@pytest.mark.parametrize("name", RECORDED)
def test_a_gpu_keeps_its_cores_in_any_order_of_ranks(name):
    machine = recorded(name)
    gpus = list(range(len(machine.gpus)))
    assert cpus_for(machine, gpus[::-1]) == cpus_for(machine, gpus)[::-1]


@pytest.mark.parametrize("reserved", [0, 2])
@pytest.mark.parametrize("name", RECORDED)
def test_jobs_on_different_gpus_of_a_shared_node_never_overlap(name, reserved):
    machine, random = recorded(name), Random(name)
    allowed = set().union(*machine.cores[reserved:])
    for _ in range(10):
        jobs = [[] for _ in range(random.randint(2, 8))]
        for gpu in range(len(machine.gpus)):
            random.choice(jobs).append(gpu)
        bindings = [cpus for gpus in jobs if gpus for cpus in cpus_for(machine, gpus, allowed)]
        bindings = [cpus for cpus in bindings if cpus != allowed]  # A lone rank may stay unbound.
        assert all(one.isdisjoint(other) for one, other in combinations(bindings, 2))


@pytest.mark.parametrize("name", RECORDED)
def test_a_lone_rank_loses_no_cpu_for_its_loader_and_none_at_all_if_all_are_equally_near(name):
    machine = recorded(name)
    for gpu in None, *range(len(machine.gpus)):
        bindings = plan(machine, resources_for(machine, [gpu]))
        assert loader_cpus(machine, bindings, 0, machine.cpus) == machine.cpus
        if gpu is None or machine.gpus[gpu].cpus == machine.cpus:
            assert bindings[0].cpus == machine.cpus
            assert thread_count(machine, bindings, 0, None) == len(machine.cores)


def test_second_ranks_on_neighbouring_gpus_take_different_idle_parts():
    machine = recorded("dgx-h100")
    bindings = cpus_for(machine, [0, 0]) + cpus_for(machine, [1, 1])
    assert sorted(bindings, key=min) == cpus_for(machine, [0, 1, 2, 3])


def test_ranks_with_no_local_core_get_no_more_than_a_rank_with_few():
    allowed = cpu_set("18-50")  # None on node 0, three on node 3.
    bindings = cpus_for(recorded("tioga-mi250x"), range(8), allowed)
    assert {len(cpus) for cpus in bindings} == {4, 5}


def test_a_leftover_core_goes_to_the_rank_that_it_is_local_to():
    assert list(map(len, cpus_for(recorded("dgx-h100"), [4, 0], {0, 1, 2}))) == [1, 2]


def test_a_leftover_core_goes_to_the_rank_that_has_its_gpu_to_itself():
    assert list(map(len, cpus_for(recorded("adroit-interleaved"), [0, 1, 0], {0, 2, 4, 6}))) == [1, 2, 1]


def test_a_job_without_gpus_spreads_over_all_cores_so_two_cannot_pile_up():
    machine = recorded("dgx-h100")
    assert cpus_for(machine, [None, None]) == list(machine.packages)


def test_a_job_with_its_own_cpuset_leaves_nothing_for_other_gpus():
    machine = recorded("dgx-h100")
    allowed = set().union(*machine.cores[:16])
    assert cpus_for(machine, [2], allowed) == [allowed]


def test_bindings_are_whole_caches_where_they_can_be(load):
    document = build(sockets=1, nodes=1, caches=4, cores=4, threads=2)
    machine = load(document)
    # Cutting 15 cores in order, as 8 and 7, would spread the first rank over three caches.
    bindings = cpus_for(machine, [None, None], all_cpus(document) - set(document["cores"][0]))
    assert [spanned(machine.l3, cpus) for cpus in bindings] == [2, 2]

    for name, ranks, caches in ("tioga-mi250x", 8, 1), ("aws-g5-48xl", 8, 3), ("dgx-a100", 8, 4):
        machine = recorded(name)
        assert {spanned(machine.l3, cpus) for cpus in cpus_for(machine, range(ranks))} == {caches}


def test_ranks_without_local_cores_each_stay_on_one_node():
    machine = recorded("gh200-quad")
    bindings = plan(machine, resources_for(machine, range(4), set(range(144))))
    assert [(len(binding.cpus), len(binding.numa)) for binding in bindings] == [(36, 1)] * 4


def test_efficiency_cores_are_shared_fairly_without_hyperthreads_to_tell_them_by(load):
    machine = load({**build(sockets=1, nodes=1, caches=1, cores=24, threads=1), "efficiency": "8-23"})
    assert [len(cpus - machine.efficiency) for cpus in cpus_for(machine, [None] * 4)] == [2] * 4


@pytest.mark.parametrize("ranks", [5, 8])
def test_ranks_that_outnumber_the_cores_keep_them_all_with_one_thread_and_their_gpus_memory(ranks):
    machine, allowed = recorded("dgx-h100"), {0, 1, 56, 57, 112}
    bindings = plan(machine, resources_for(machine, range(ranks), allowed))
    for rank, binding in enumerate(bindings):
        assert (binding.cpus, binding.numa) == (allowed, (machine.gpus[rank].numa,))
        assert thread_count(machine, bindings, rank, None) == 1


def test_the_nodes_without_a_gpu_give_their_memory_along_with_their_cores():
    machine = recorded("dgx-a100")
    nodes = [binding.numa for binding in plan(machine, resources_for(machine, range(8)))]
    assert nodes == [pair for pair in [(2, 3), (0, 1), (6, 7), (4, 5)] for _ in range(2)]


def test_a_gpu_on_a_memory_only_node_uses_the_nearest_cpus_and_their_memory(load):
    document = build(sockets=2, nodes=1, caches=1, cores=4, threads=1)
    document["numa"]["2"] = ""
    document["distances"] = {"2": [120, 80, 10]}
    add_gpu(document, 2)
    machine = load(document)
    (binding,) = plan(machine, resources_for(machine, [0]))
    assert (binding.cpus, binding.numa) == (machine.numa[1], (1,))


def test_node_mode_gives_all_local_cpus_or_the_next_nearest():
    machine = recorded("dgx-a100")
    assert cpus_for(machine, [0, 1], affinity="node") == [machine.gpus[0].cpus] * 2
    assert cpus_for(machine, [2, 0, 4], {0, 16}, "node") == [{16}, {0, 16}, {0, 16}]
    assert cpus_for(machine, [0], {0, 64}, "node") == [{0}]


@pytest.mark.parametrize(
    ("affinity", "quota", "threads"),
    [("exclusive", None, 14), ("node", None, 14), ("exclusive", 36.5, 4), ("exclusive", 0.5, 1)],
)
def test_threads_are_physical_cores_within_a_fair_part_of_the_quota(affinity, quota, threads):
    machine = recorded("dgx-h100")
    bindings = plan(machine, resources_for(machine, range(8)), affinity)
    assert thread_count(machine, bindings, 3, quota) == threads


def test_loaders_get_the_cores_that_no_other_rank_has():
    machine = recorded("pascal-one-sided")
    bindings = plan(machine, resources_for(machine, [0, 1]))
    assert loader_cpus(machine, bindings, 0, machine.cpus) == bindings[0].cpus | machine.packages[1]

    bindings = plan(machine, resources_for(machine, [0, 1]), [[0], [1]])
    assert loader_cpus(machine, bindings, 0, frozenset({0, 1, 2, 37})) == {0, 2}  # 37 is on the core of 1.


@pytest.mark.parametrize(
    ("gpus", "allowed", "launcher", "advice"),
    [
        ([0, 4], "0-27", "slurm", "GPU 0000:9d:00.0, so copies will be slower.*--gres-flags=enforce-binding"),
        ([0, 4], "0-27", "openmpi", "No allowed CPU is local.*--bind-to none"),
        ([None], "0,112", "openmpi", "one core each.*--bind-to none"),
        ([0], "0", "slurm", "one core each.*--cpus-per-task"),
        ([0, 4], "0-56", "slurm", "one rank gets 1 of 57"),
        ([0, 4], "0-13,56-69", "slurm", None),
        ([0], "0-223", "openmpi", None),
        ([None], "0", "slurm", None),
    ],
)
def test_a_poor_allocation_gets_one_notice_with_the_flag_to_change(gpus, allowed, launcher, advice):
    machine = recorded("dgx-h100")
    resources = resources_for(machine, gpus, cpu_set(allowed))
    notices = advise(machine, resources, plan(machine, resources), launcher)
    assert [bool(re.search(advice or "", notice)) for notice in notices] == ([True] if advice else [])
