"""Real processes and real stores on loopback, with what goes wrong on shared nodes."""

import os
import re
import socket
import time
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from lightning_distinit import session
from lightning_distinit.launch import current_launch, detect
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.request import Request
from lightning_distinit.rendezvous.join import join
from tests.support.forked import attempt, bare_ranks, slurm_ranks, succeed, values
from tests.support.processes import free_port


def join_and_exchange(seconds=60):
    time.sleep(float(os.environ.get("DELAY", 0)))
    own = session.current()
    result = join(own, current_launch(), Request(), timedelta(seconds=seconds))
    everyone = result.exchange(os.environ.get("TEAM"), lambda teams: [teams] * len(teams))
    return own.launch.main_address, own.launch.main_port, everyone


def port_of(ranks):
    return detect({name: str(value) for name, value in ranks[0].items()}, Process()).main_port


def test_a_silent_stranger_on_our_port_is_stepped_around():
    ranks = slurm_ranks(2)
    with socket.create_server(("", port_of(ranks))):
        first, second = values(join_and_exchange, ranks)
    assert first == second
    assert first[1] != port_of(ranks)


def test_two_jobs_whose_ports_collide_each_find_their_own():
    one = slurm_ranks(2, TEAM="one", SLURM_JOB_ID=4000 + os.getpid() % 1000, SLURM_STEP_ID=139)
    other = slurm_ranks(2, TEAM="other", SLURM_JOB_ID=one[0]["SLURM_JOB_ID"] + 1)
    assert port_of(one) == port_of(other)
    other[0]["DELAY"] = 0.2
    found = values(join_and_exchange, one + other)
    assert [teams for *_, teams in found] == [["one"] * 2] * 2 + [["other"] * 2] * 2


def test_the_users_port_is_never_swapped_for_another_and_every_rank_learns_that_it_is_taken():
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        outcomes = attempt(join_and_exchange, slurm_ranks(2, 1, MASTER_PORT=port), 600, timeout=30)
    for outcome in outcomes:
        assert f"LaunchError: Rank 0 can't listen on port {port}" in outcome.error
        assert "Set MASTER_PORT" in outcome.error
    assert re.search(r"The port is [^.]*MASTER_PORT", outcome.error)


@pytest.mark.slow
def test_without_a_job_id_a_waiting_rank_says_early_that_the_port_may_be_taken():
    other_job = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    first, second = attempt(join_and_exchange, bare_ranks(2, MASTER_PORT=other_job.port), 7)
    assert "can't listen" in first.error
    assert second.output.count(f"Something listens at 127.0.0.1:{other_job.port}") == 1
    assert "Gave up after 7 s" in second.error
    assert other_job.num_keys() == 0


@pytest.mark.slow
def test_a_rank_0_that_is_only_late_is_waited_for_in_silence():
    ranks = slurm_ranks(2, MASTER_PORT=free_port())
    ranks[0]["DELAY"] = 7
    first, second = succeed(join_and_exchange, ranks)
    assert (first.value, second.output) == (second.value, "")


def test_everyone_who_came_learns_who_did_not():
    ranks = bare_ranks(4)
    for outcome in attempt(join_and_exchange, [ranks[0], ranks[2]], 3):
        assert f"rank 1, rank 3 of 4 to arrive at 127.0.0.1:{ranks[0]['MASTER_PORT']}" in outcome.error


@pytest.mark.parametrize("has_local_rank", [False, True])
def test_nodes_that_wait_for_ranks_which_lightning_was_to_start_get_a_hint(has_local_rank):
    shared = {"WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"LOCAL_RANK": 0} if has_local_rank else {}
    for outcome in attempt(join_and_exchange, [shared | {"RANK": n, "NODE_RANK": n} for n in range(2)], 2):
        assert "rank 2, rank 3 of 4" in outcome.error
        assert ("DISTINIT_LAUNCHER=lightning" in outcome.error) != has_local_rank


def test_an_absent_rank_0_is_named_with_its_address():
    ranks = bare_ranks(2)
    (outcome,) = attempt(join_and_exchange, ranks[1:], 1)
    assert f"rank 0 at 127.0.0.1:{ranks[0]['MASTER_PORT']}" in outcome.error


@pytest.mark.parametrize(
    ("change", "message"),
    [({"RANK": 1}, "both claim to be rank 1"), ({"WORLD_SIZE": 5}, "expects 4 ranks, but rank 2 expects 5")],
)
def test_ranks_that_disagree_all_stop_without_waiting_for_the_rest(change, message):
    ranks = bare_ranks(4)
    for outcome in attempt(join_and_exchange, [ranks[0], ranks[1], ranks[2] | change | {"DELAY": 2}], 600):
        assert message in outcome.error


def test_what_a_crashed_attempt_left_in_torchruns_store_is_passed_over():
    agent = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = bare_ranks(3, MASTER_PORT=agent.port, TORCHELASTIC_USE_AGENT_STORE=True, TEAM="old")
    agent.set("distinit//open", "3-crashed")
    agent.set("distinit/3-crashed/1/from/2", "{}")
    ranks = [env | {"TEAM": "new"} for env in ranks]
    ranks[0]["DELAY"] = 1
    assert [teams for *_, teams in values(join_and_exchange, ranks)] == [["new"] * 3] * 3


@pytest.mark.parametrize(
    "env",
    [
        {"RANK": 1, "WORLD_SIZE": 2},
        {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1, "PMI_FD": 1},
    ],
    ids=["bare", "hydra without its socket"],
)
def test_with_no_way_to_find_rank_0_the_variables_to_set_are_named(env):
    (outcome,) = attempt(join_and_exchange, [env])
    assert outcome.error.startswith("LaunchError: MASTER_ADDR and MASTER_PORT are not set")
