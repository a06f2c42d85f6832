"""One rank's examination: the start of a real job, and then the measurements."""

import logging
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_distinit import runtime
from lightning_distinit.adapters import script
from lightning_distinit.doctor.chart import Chart
from lightning_distinit.doctor.probes import address, collectives, compute, host, seat
from lightning_distinit.doctor.probes.nccl_log import NcclLog
from lightning_distinit.ending import guard, teardown
from lightning_distinit.gpu import identity
from lightning_distinit.launch import Launch
from lightning_distinit.options import Options
from lightning_distinit.rendezvous import arrival


def examine(launch: Launch, chart: Chart, log: NcclLog, seconds: float) -> None:
    """May raise, or never return. The chart then says how far it came."""
    timeout = timedelta(seconds=seconds + 60)  # The watch ends any wait before torch does, and says more.
    logging.getLogger("lightning_distinit").setLevel(logging.ERROR)  # The report has the table and notices.
    if name := launch.main_address:
        threading.Thread(target=lambda: chart.note(**address.resolve(name)), daemon=True).start()

    backend = "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    if backend == "nccl":
        log.start()
    chart.note(versions=host.versions() | seat.versions(), infiniband=host.infiniband())
    chart.note(backend=backend, unusable_gpus=seat.unusable_gpus())
    for device in script.devices_for(backend, launch):
        if device.type == "cuda":
            identity.identify(device.index)  # So that a driver that hangs is not taken for a network fault.

    chart.begin("meet")
    started = _start(launch, chart, backend, timeout)
    launch, device = started.launch, started.device
    chart.note(address=launch.main_address or "", **seat.describe(started))

    chart.begin("connect")
    runtime.connect(started, backend, timeout)
    chart.note(network=log.network())

    chart.begin("all-reduce")
    chart.note(**collectives.all_reduce(device), network=log.network())

    assert launch.node_rank is not None and launch.num_nodes and launch.most_ranks_per_node
    if launch.num_nodes > 1:
        chart.begin("links")
        chart.note(**collectives.links(device, launch.node_rank, launch.num_nodes, launch.local_rank == 0))

    if device.type == "cuda":
        chart.begin("copy")
        measure = compute.prepare_copy(device)
        for turn in range(launch.most_ranks_per_node):  # Neighbours may share a PCIe switch.
            collectives.barrier(device)
            if turn == launch.local_rank:
                chart.note(**measure())
        collectives.barrier(device)

    chart.begin("compute")
    chart.note(**compute.on_gpu(device) if device.type == "cuda" else compute.on_cpu())

    chart.begin("finish")
    collectives.barrier(device)
    teardown.current().destroy_now(has_failed=False)
    chart.begin("done")


def _start(launch: Launch, chart: Chart, backend: str, timeout: timedelta) -> runtime.Started:
    try:
        return script.start(launch, Options(configure_logging=False), backend, timeout)
    except Exception:
        if launch.rank == 0 and launch.main_port and arrival.latest_meeting is None:
            chart.note(is_port_taken=address.is_port_taken(launch.main_port))
        raise
    finally:
        guard.leave()  # It has shown that it can start. On a failure it would end us before the report.
