"""Starts one rank as a real job would, and then runs the probes."""

import logging
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_distinit import runtime
from lightning_distinit.adapters import script
from lightning_distinit.doctor.probes import address, collectives, compute, host, resources
from lightning_distinit.doctor.probes.nccl_log import NcclLog
from lightning_distinit.doctor.recorder import Recorder
from lightning_distinit.ending import guard, teardown
from lightning_distinit.gpu import identity
from lightning_distinit.launch import Launch
from lightning_distinit.options import Options
from lightning_distinit.rendezvous import arrival


def run(launch: Launch, recorder: Recorder, log: NcclLog, seconds: float) -> None:
    """Run each stage in order. If one raises or hangs, the record shows which."""
    timeout = timedelta(seconds=seconds + 60)  # The watchdog must time out first, as it explains more.
    logging.getLogger("lightning_distinit").setLevel(logging.ERROR)  # The report repeats these messages.
    if name := launch.main_address:
        threading.Thread(target=lambda: recorder.update(**address.resolve(name)), daemon=True).start()

    backend = "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    if backend == "nccl":
        log.start()
    recorder.update(versions=host.versions() | resources.versions(), infiniband=host.infiniband())
    recorder.update(backend=backend, unusable_gpus=resources.unusable_gpus())
    for device in script.devices_for(backend, launch):
        if device.type == "cuda":
            identity.identify(device.index)  # A hung driver blocks here, so the network is not blamed.

    recorder.begin_stage("meet")
    started = _start(launch, recorder, backend, timeout)
    launch, device = started.launch, started.device
    recorder.update(address=launch.main_address or "", **resources.describe(started))

    recorder.begin_stage("connect")
    runtime.connect(started, backend, timeout)
    recorder.update(network=log.network())

    recorder.begin_stage("all-reduce")
    recorder.update(**collectives.all_reduce(device), network=log.network())

    assert launch.node_rank is not None and launch.num_nodes and launch.most_ranks_per_node
    if launch.num_nodes > 1:
        recorder.begin_stage("links")
        recorder.update(
            **collectives.links(device, launch.node_rank, launch.num_nodes, launch.local_rank == 0)
        )

    if device.type == "cuda":
        recorder.begin_stage("copy")
        measure = compute.prepare_copy(device)
        for turn in range(launch.most_ranks_per_node):  # Take turns, as GPUs may share a PCIe switch.
            collectives.barrier(device)
            if turn == launch.local_rank:
                recorder.update(**measure())
        collectives.barrier(device)

    recorder.begin_stage("compute")
    recorder.update(**compute.on_gpu(device) if device.type == "cuda" else compute.on_cpu())

    recorder.begin_stage("finish")
    collectives.barrier(device)
    teardown.current().destroy_now(has_failed=False)
    recorder.begin_stage("done")


def _start(launch: Launch, recorder: Recorder, backend: str, timeout: timedelta) -> runtime.Started:
    try:
        return script.start(launch, Options(configure_logging=False), backend, timeout)
    except Exception:
        if launch.rank == 0 and launch.main_port and arrival.latest_meeting is None:
            recorder.update(is_port_taken=address.is_port_taken(launch.main_port))
        raise
    finally:
        guard.leave()  # After a failure, the guard would end this process before the report.
