from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit.errors import LaunchError
from lightning_distinit.gpu.assignment import assign
from lightning_distinit.launch import Launch
from lightning_distinit.rendezvous.assignment import RankInfo, assign_ranks


def assigned(*infos, launcher="openmpi"):
    return assign_ranks(infos, Launch(launcher, 0, len(infos)))


def places(*infos):
    return [(s.node_rank, s.local_rank, s.local_world_size) for s in assigned(*infos)]


def test_nodes_are_numbered_from_rank_0s_host_where_the_launcher_does_not_say():
    assert places(RankInfo("b"), RankInfo("a"), RankInfo("b")) == [(0, 0, 2), (1, 0, 1), (0, 1, 2)]


def test_the_launchers_numbers_hold_even_on_one_machine():
    infos = RankInfo("a", local_rank=0, node_rank=1), RankInfo("a", local_rank=0, node_rank=0)
    assert places(*infos) == [(1, 0, 1), (0, 0, 1)]
    assert [len(assignment.neighbours) for assignment in assigned(*infos)] == [2, 2]


def test_ranks_that_all_claim_local_rank_0_are_told_apart():
    assert places(*[RankInfo("a", local_rank=0, node_rank=0)] * 2) == [(0, 0, 2), (0, 1, 2)]


def test_machines_with_one_name_are_two_nodes():
    assert places(RankInfo("localhost", boot="x"), RankInfo("localhost", boot="y")) == [(0, 0, 1), (1, 0, 1)]


def test_the_address_that_worked_from_afar_is_passed_on():
    assignments = assigned(RankInfo("a", found_at="a.internal"), RankInfo("b", found_at="10.0.0.1"))
    assert {assignment.main_address for assignment in assignments} == {"10.0.0.1"}


def test_a_request_is_judged_once_the_layout_is_known():
    assert len(assigned(*(RankInfo(host, devices=2, num_nodes=2) for host in "aab"))) == 3
    with pytest.raises(LaunchError, match=r"devices=3.*up to 2 ranks"):
        assigned(*(RankInfo(host, devices=3) for host in "aab"))
    with pytest.raises(LaunchError, match=r"num_nodes=3.*on 2 nodes"):
        assigned(*(RankInfo(host, num_nodes=3) for host in "aab"))


def test_a_rank_that_sees_no_gpu_is_named():
    with pytest.raises(LaunchError, match="rank 1 on b would use gloo"):
        assigned(RankInfo("a", backend="nccl"), RankInfo("b", backend="gloo"))


@pytest.mark.parametrize(
    ("visible", "positions"),
    [
        (["abcd"] * 4, [0, 1, 2, 3]),
        (["a", "b"], [0, 0]),
        (["ab", "ab", "cd", "cd"], [0, 1, 0, 1]),
        (["ab", "cd", "ab", "cd"], [0, 0, 1, 1]),
        (["abc", "abc", "abc", "d"], [0, 1, 2, 0]),
        (["ab", "a"], [1, 0]),
        (["ab"] * 4, [0, 1, 0, 1]),
    ],
)
def test_gpu_layouts(visible, positions):
    assert assign(visible) == positions


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=4, unique=True), max_size=5))
def test_no_other_choice_uses_more_gpus(visible):
    chosen = {gpus[position] for gpus, position in zip(visible, assign(visible), strict=True)}
    assert len(chosen) == max(len(set(choice)) for choice in product(*visible))
