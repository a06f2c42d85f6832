"""The parts of the probes that need no process group."""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_distinit.doctor.probes import compute, host, resources
from lightning_distinit.doctor.probes.collectives import bus_bandwidth, ring_rounds
from lightning_distinit.doctor.probes.nccl_log import NcclLog
from lightning_distinit.launch import Launch
from lightning_distinit.placement.advice import UNKNOWN_GPUS
from lightning_distinit.report import RankReport
from lightning_distinit.session import Session
from tests.doctor.simulated import server


@pytest.mark.parametrize("count", [2, 3, 4, 5, 128])
def test_each_node_is_paired_with_both_its_neighbours(count):
    rounds = ring_rounds(count)
    assert all(partners[other] == node for partners in rounds for node, other in partners.items())
    for node in range(count):
        paired = [partners[node] for partners in rounds if node in partners]
        assert sorted(paired) == sorted({(node - 1) % count, (node + 1) % count})


def test_bus_bandwidth_is_that_of_nccl_tests():
    assert [bus_bandwidth(800, 2.0, size) for size in (2, 8)] == [400, 700]


def test_only_infiniband_ports_that_are_up_count(tmp_path):
    ports = {
        "mlx5_0": ("4: ACTIVE", "InfiniBand"),
        "mlx5_1": ("1: DOWN", "InfiniBand"),
        "mlx5_2": ("4: ACTIVE", "Ethernet"),
    }
    for name, (state, layer) in ports.items():
        (port := tmp_path / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text(f"{layer}\n")
    assert host.infiniband(tmp_path) == ["mlx5_0"]
    assert host.infiniband(tmp_path / "absent") == []


@pytest.mark.parametrize(
    ("level", "has_failed", "lines"), [("", False, 0), ("", True, 1), ("warn", False, 1), ("INFO", False, 2)]
)
def test_nccls_warnings_are_shown_after_a_failure_or_on_request(
    monkeypatch, capsys, level, has_failed, lines
):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": level})
    (log := NcclLog()).start()
    written = ["a:1:1 [0] NCCL INFO Using network IB", "a:1:1 [0] net.cc:9 NCCL WARN no route"]
    (path := Path(os.environ["NCCL_DEBUG_FILE"])).write_text("".join(f"{line}\n" for line in written))
    assert log.network() == "IB"
    log.close(has_failed=has_failed)
    assert capsys.readouterr().err.splitlines() == written[len(written) - lines :]
    assert not path.exists()


@pytest.mark.parametrize(("name", "notices"), [("dgx-a100", [UNKNOWN_GPUS]), (None, [])])
def test_a_gpu_of_unknown_place_matters_only_with_several_numa_nodes(monkeypatch, name, notices):
    machine = server(name or "dgx-a100")
    machine = machine if name else replace(machine, numa={0: machine.cpus}, gpus=())
    monkeypatch.setattr(resources, "discover", lambda *_: machine)
    report = RankReport("a", "cpu", "0", 1, notices=[UNKNOWN_GPUS])
    session = Session()
    session.launch, session.device, session.report = (
        Launch("none", 0, 1, local_rank=0),
        torch.device("cpu"),
        report,
    )
    assert resources.describe(session)["notices"] == notices


@pytest.mark.parametrize(
    ("shares", "share"),
    [
        ([1.0] * 3, 1.0),
        ([0.2] * 6 + [0.9, 1.0], 0.9),  # A load that passes.
        ([0.25] * 9 + [1.0], 0.25),  # Its rivals finish first.
    ],
)
def test_a_rank_measures_until_it_has_had_its_core_twice(monkeypatch, shares, share):
    clock = SimpleNamespace(wall=0.0, cpu=0.0, shares=[1.0, *shares])
    clock.perf_counter = lambda: clock.wall
    clock.thread_time = clock.process_time = lambda: clock.cpu

    def take_one_round(*_, out):
        clock.wall += 1
        clock.cpu += clock.shares.pop(0)

    monkeypatch.setattr(compute, "time", clock)
    monkeypatch.setattr(torch, "mm", take_one_round)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert compute.on_cpu()["core_share"] == pytest.approx(share)
    assert clock.shares == []
