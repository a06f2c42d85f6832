from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit.errors import LaunchError
from lightning_distinit.gpu.assignment import assign
from lightning_distinit.launch import Launch
from lightning_distinit.rendezvous.roster import Card, seat


def seated(*cards, launcher="openmpi"):
    return seat(cards, Launch(launcher, 0, len(cards)))


def places(*cards):
    return [(s.node_rank, s.local_rank, s.local_world_size) for s in seated(*cards)]


def test_nodes_are_numbered_from_rank_0s_host_where_the_launcher_does_not_say():
    assert places(Card("b"), Card("a"), Card("b")) == [(0, 0, 2), (1, 0, 1), (0, 1, 2)]


def test_the_launchers_numbers_hold_even_on_one_machine():
    cards = Card("a", local_rank=0, node_rank=1), Card("a", local_rank=0, node_rank=0)
    assert places(*cards) == [(1, 0, 1), (0, 0, 1)]
    assert [len(seating.neighbours) for seating in seated(*cards)] == [2, 2]


def test_ranks_that_all_claim_local_rank_0_are_told_apart():
    assert places(*[Card("a", local_rank=0, node_rank=0)] * 2) == [(0, 0, 2), (0, 1, 2)]


def test_machines_with_one_name_are_two_nodes():
    assert places(Card("localhost", boot="x"), Card("localhost", boot="y")) == [(0, 0, 1), (1, 0, 1)]


def test_the_address_that_worked_from_afar_is_passed_on():
    seatings = seated(Card("a", found_at="a.internal"), Card("b", found_at="10.0.0.1"))
    assert {seating.main_address for seating in seatings} == {"10.0.0.1"}


def test_a_request_is_judged_once_the_layout_is_known():
    assert len(seated(*(Card(host, devices=2, num_nodes=2) for host in "aab"))) == 3
    with pytest.raises(LaunchError, match=r"devices=3.*up to 2 ranks"):
        seated(*(Card(host, devices=3) for host in "aab"))
    with pytest.raises(LaunchError, match=r"num_nodes=3.*on 2 nodes"):
        seated(*(Card(host, num_nodes=3) for host in "aab"))


def test_a_rank_that_sees_no_gpu_is_named():
    with pytest.raises(LaunchError, match="rank 1 on b would use gloo"):
        seated(Card("a", backend="nccl"), Card("b", backend="gloo"))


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
