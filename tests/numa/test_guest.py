"""Placement on a real kernel with two sockets and five NUMA nodes. The guest is described in its script.

GPUs 0 and 1 are on node 1, GPU 2 on node 3 and GPU 3 on node 2. Node 0 has no GPU and node 4 no CPU.
"""

import json
import sys

import pytest

from tests.placement.machines import cpu_set
from tests.support.processes import ROOT, run

pytestmark = [pytest.mark.numa, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def guest():
    command = [ROOT / "tests/testbeds/numa-guest.sh", sys.executable, "-m", "tests.numa.in_guest"]
    finished = run(command, cwd=ROOT, timeout=840)
    assert finished.status == 0, finished.output
    assert '"error"' not in finished.output, finished.output
    return json.loads(finished.output.splitlines()[-1])


def masks(seen):
    """The CPUs of each of a rank's four threads, which must be the same for all."""
    assert len(seen["masks"]) == 4
    (mask,) = set(seen["masks"])
    return mask


def nodes_with_pages(seen):
    return sorted(map(int, seen["pages"]))


def test_discovery_finds_the_sockets_nodes_and_cores(guest):
    machine = guest["topology"]
    assert machine["cores"] == [[cpu, cpu + 1] for cpu in range(0, 16, 2)]
    assert machine["packages"] == machine["l3"] == ["0-7", "8-15"]
    assert machine["numa"] == {"0": "0-3", "1": "4-7", "2": "8-11", "3": "12-15", "4": ""}
    assert machine["distances"]["1"] == [12, 10, 32, 32, 80]


def test_the_plan_command_keeps_to_its_cpuset(guest):
    ranks = guest["plan in a cpuset"]["ranks"]
    assert [(rank["cpus"], rank["numa"]) for rank in ranks] == [([4, 5, 6, 7], [1]), ([8, 9, 10, 11], [2])]


def test_every_thread_is_bound_and_the_node_without_a_gpu_is_used(guest):
    ranks = guest["all GPUs"]
    assert [masks(rank) for rank in ranks] == ["0-1,4-5", "2-3,6-7", "12-15", "8-11"]
    for rank in ranks:
        assert set(rank["cpus"]) == set(rank["workers"]) == cpu_set(masks(rank))
        assert (rank["threads"], rank["notices"], rank["repeats"]) == (2, [], True)


def test_pages_land_on_the_node_of_the_core_that_asks_for_them(guest):
    policies = ["prefer (many):0-1"] * 2 + ["prefer:3", "prefer:2"]
    for rank, policy, nodes in zip(guest["all GPUs"], policies, [[0, 1], [0, 1], [3], [2]], strict=True):
        assert (rank["policy"], rank["numa"]) == (policy, nodes)
        assert set(nodes_with_pages(rank)) <= set(nodes)
    assert [nodes_with_pages(rank) for rank in guest["from each of its nodes"]] == [[0], [1]]


def test_a_kernel_that_can_prefer_only_one_node_does_the_same_with_no_policy(guest):
    for rank, node in zip(guest["old kernel"], [0, 1], strict=True):
        assert (rank["policy"], nodes_with_pages(rank)) == ("default", [node])
        assert (rank["numa"], rank["notices"]) == ([0, 1], [])


def test_preparing_data_has_all_cpus_and_no_policy_and_then_the_binding_again(guest):
    for rank in guest["all GPUs"]:
        wide = rank["widened"]
        assert (masks(wide), wide["policy"], wide["threads"]) == ("0-15", "default", 8)
        assert rank["policy after that"] == rank["policy"]
    assert guest["quota"]["widened"]["threads"] == 4
    assert guest["user's policy"]["widened"]["policy"] == "interleave:0,3"


def test_a_full_node_spills_over_and_the_job_lives(guest):
    pages = guest["more than a node holds"]["pages"]
    assert max(pages, key=pages.get) == "3"
    assert len(pages) > 1


def test_release_restores_every_thread_and_the_policy(guest):
    for rank in guest["all GPUs"]:
        assert (masks(rank["released"]), rank["released"]["policy"]) == ("0-15", "default")


def test_two_jobs_keep_apart_and_their_loaders_may_use_the_rest(guest):
    assert [masks(job) for job in guest["two jobs"]] == ["4-5", "6-7"]
    assert [job["workers"] for job in guest["two jobs"]] == [list(range(16))] * 2


def test_cpu_ranks_get_a_socket_each_and_its_memory(guest):
    ranks = guest["CPU ranks"]
    assert [masks(rank) for rank in ranks] == ["0-7", "8-15"]
    assert [rank["policy"] for rank in ranks] == ["prefer (many):0-1", "prefer (many):2-3"]
    for rank in ranks:
        assert set(nodes_with_pages(rank)) <= set(rank["numa"])


def test_node_mode_shares_the_local_cpus_and_the_threads(guest):
    assert [(masks(rank), rank["threads"]) for rank in guest["node"]] == [("4-7", 1)] * 2


def test_a_cpuset_far_from_two_gpus_is_shared_and_gets_one_warning(guest):
    ranks = guest["one socket"]
    assert [masks(rank) for rank in ranks] == ["4-5", "6-7", "0-1", "2-3"]
    assert [nodes_with_pages(rank) for rank in ranks] == [[1], [1], [0], [0]]
    (notice,) = {notice for rank in ranks for notice in rank["notices"]}
    assert "0000:61:00.0, 0000:81:00.0" in notice
    assert "--gres-flags=enforce-binding" in notice


def test_memory_that_the_cpuset_forbids_is_not_asked_for(guest):
    rank = guest["other memory"]
    assert (masks(rank), rank["notices"]) == ("8-11", [])
    assert rank["numa"] == nodes_with_pages(rank) == [3]


def test_a_quota_on_a_parent_group_limits_the_threads_but_not_the_cores(guest):
    assert (masks(guest["quota"]), guest["quota"]["threads"]) == ("0-7", 2)


def test_a_policy_that_the_user_set_is_left_alone(guest):
    rank = guest["user's policy"]
    assert rank["policy"] == rank["released"]["policy"] == "interleave:0,3"
    assert rank["numa"] == [0, 3]


def test_offline_cpus_are_left_out(guest):
    assert sorted(cpu for rank in guest["offline CPUs"] for cpu in cpu_set(masks(rank))) == list(range(6))
