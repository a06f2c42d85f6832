"""What is read from the record of collectives. The entries are made up as ProcessGroupNCCL writes them."""

import pickle
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from lightning_distinit.compat.flight_recorder import FlightRecorder
from tests.support.processes import run
from tests.support.requirements import needs_gloo_record
from tests.support.scripts import python


def entry(name, number, *, batch=0, size=1, is_p2p=False, is_finished=True):
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "p2p_seq_id": batch,
        "is_p2p": is_p2p,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if is_finished else "scheduled",
        "retired": is_finished,
    }


def uneven_all_gather(number):
    parts = [entry("_broadcast_oop", number, size=size, is_finished=False) for size in range(1, 9)]
    return [*parts, entry("ALLGATHER_coalesced", number)]


def batch_isend_irecv(after, *, is_finished):
    parts = [
        entry(name, after, batch=1, is_p2p=True, is_finished=False) for name in ("send 0->1", "recv 0<-1")
    ]
    return [*parts, entry("coalesced", after, batch=1, is_finished=is_finished)]


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda graph: None)
    monkeypatch.delattr(torch._C._distributed_c10d, "_dump_fr_trace", raising=False)
    with ExitStack() as undo:
        yield FlightRecorder(undo)


@pytest.fixture
def read(record, monkeypatch):
    """Gives the operation and the number of each entry, and whether it has finished."""

    def read(entries, begun=-1, finished=-1):
        status = {"0": {"last_enqueued_collective": begun, "last_completed_collective": finished}}
        dump = pickle.dumps({"entries": entries, "pg_status": status})
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace", lambda *_: dump, raising=False)
        return [(one.operation, one.number, one.is_finished) for one in record.recent_entries(10, 2)]

    return read


def test_the_parts_of_a_finished_call_are_not_waited_for(read):
    entries = [*uneven_all_gather(1), *batch_isend_irecv(1, is_finished=True)]
    assert read([*entries, entry("all_reduce", 2, batch=1, is_finished=False)]) == [
        ("ALLGATHER_coalesced", 1, True),
        ("coalesced", 0, True),
        ("all_reduce", 2, False),
    ]


def test_a_batch_of_sends_is_not_paired_with_the_collective_before_it(read):
    entries = [entry("all_reduce_barrier", 1), *batch_isend_irecv(1, is_finished=False)]
    assert read(entries) == [("barrier", 1, True), ("coalesced", 0, False)]


def test_only_nccls_counters_are_read_once_a_graph_has_been_captured(record, read):
    assert read([entry("broadcast", 1)], 1, 1) == [("broadcast", 1, True)]
    torch.cuda.CUDAGraph.capture_begin(None)
    assert read([entry("broadcast", 1)], 1, 1) == []
    assert not record.has_unfinished()
    read([], 2, 1)
    assert record.has_unfinished()


@pytest.mark.parametrize("name", ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"])
def test_nothing_of_nccls_is_read_without_its_watchdog(record, read, monkeypatch, name):
    monkeypatch.setenv(name, "0")
    assert read([entry("broadcast", 1)]) == [("broadcast", 1, True)]
    monkeypatch.setenv(name, "1")
    assert read([entry("broadcast", 1)]) == []
    assert record.group_counters() == []


def read_a_real_record():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
    with ExitStack() as undo:
        (barrier,) = FlightRecorder(undo).recent_entries(1, 1)
    assert "read_a_real_record" in [function for *_, function in barrier.frames]
    assert not {"torch._inductor", "torch._dynamo"} & sys.modules.keys()
    dist.destroy_process_group()


@pytest.mark.slow
@needs_gloo_record
def test_reading_imports_nothing():
    """In a new process, as the forked ones have imported torch's compiler."""
    finished = run(python(read_a_real_record), timeout=60)
    assert finished.status == 0, finished.output
