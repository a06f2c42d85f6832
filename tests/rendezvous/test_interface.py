"""gloo's interface is named only where gloo would be wrong. ``tests/cluster`` has the real case."""

import socket

import pytest

from lightning_distinit.launch import Launch
from lightning_distinit.rendezvous import interface
from lightning_distinit.rendezvous.assignment import RankInfo, assign_ranks


@pytest.fixture
def as_on_debian(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")


def test_the_interface_is_the_one_that_leads_to_rank_0(as_on_debian):
    assert interface.gloo_variables("127.0.0.5") == {"GLOO_SOCKET_IFNAME": "lo"}


def test_a_job_on_one_host_is_left_alone(as_on_debian):
    assert interface.gloo_variables("") == {}


def test_the_users_interface_stays(as_on_debian, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    assert interface.gloo_variables("127.0.0.5") == {}


@pytest.mark.parametrize(
    ("reached", "expected"),
    [(["", "", "10.0.0.1", "10.1.0.1"], ["10.0.0.1"] * 3 + ["10.1.0.1"]), (["", ""], ["", ""])],
)
def test_rank_0s_host_uses_the_address_that_the_others_reached(reached, expected):
    infos = [RankInfo(host=ip or "first", remote_ip=ip) for ip in reached]
    assert [one.main_ip for one in assign_ranks(infos, Launch("slurm", 0, len(infos)))] == expected
