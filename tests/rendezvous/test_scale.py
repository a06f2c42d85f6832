"""What a large job asks of the store, which one thread serves. Requests are counted, and nothing is timed."""

import sys
from dataclasses import replace

import pytest
from torch.distributed import TCPStore

from benchmarks.rendezvous import CountedStore
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch
from lightning_distinit.rendezvous.exchange import Rendezvous
from lightning_distinit.rendezvous.store import Endpoint, find_store
from tests.support.processes import ROOT, run


def test_a_rank_of_a_large_job_polls_rarely_and_learns_who_is_missing_from_one_request():
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    server.set("distinit//open", "2048-name")
    server.set("distinit/2048-name/1/posted/0", "".join(f"{rank} " for rank in range(2, 2048) if rank != 777))
    server.append("distinit/2048-name/1/posted/0", "0 ")
    launch = Launch("slurm", 1, 2048, main_address="127.0.0.1", main_port=server.port)
    rendezvous = Rendezvous(launch, 60, is_first=True)
    store = CountedStore(rendezvous.handle.store)
    rendezvous.handle, rendezvous._timeout = replace(rendezvous.handle, store=store), 0.4
    with pytest.raises(LaunchError, match="waiting for rank 777 of 2048 to arrive"):
        rendezvous.exchange(None, list)
    assert store.requests < 20


@pytest.mark.parametrize(("world_size", "is_suspicious"), [(8, True), (1024, False)])
def test_a_store_that_is_slow_to_answer_a_large_job_is_not_taken_for_a_stranger(
    monkeypatch, caplog, world_size, is_suspicious
):
    monkeypatch.setattr(Endpoint, "store_with", lambda *_: None)
    monkeypatch.setattr(Endpoint, "seconds_open", 10.0)
    launch = Launch("torchrun", 1, world_size, main_address="127.0.0.1", main_port=1)
    with pytest.raises(LaunchError, match="Gave up"):
        find_store(launch, "key", 0.01, is_port_free=True)
    assert ("Something listens" in caplog.text) == is_suspicious


@pytest.mark.slow
def test_the_benchmark_ends_every_rank_of_every_case_rightly():
    finished = run([sys.executable, "-m", "benchmarks.rendezvous", "24", "--timeout=5"], cwd=ROOT)
    assert finished.status == 0, finished.output
    assert finished.output.count("\n| 24 | ") == 3
