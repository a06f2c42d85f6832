"""Starts one rank as a real job would, and then runs the probes."""

import logging
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_distinit import session, startup
from lightning_distinit.doctor.probes import (
    address,
    collectives,
    compute,
    host,
    monitor,
    resources,
    slurm_job,
)
from lightning_distinit.doctor.probes.nccl_log import NcclLog
from lightning_distinit.doctor.recorder import Recorder
from lightning_distinit.gpu import identity
from lightning_distinit.integrations import script
from lightning_distinit.launch import Launch
from lightning_distinit.options import Options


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
    own = session.current()
    device = _start(launch, recorder, backend, timeout).device
    assert own.launch is not None
    launch = own.launch
    recorder.update(address=launch.main_address or "", **resources.describe(own))
    asking = threading.Thread(target=_ask_slurm, args=(launch, recorder), daemon=True)
    asking.start()

    if launch.world_size > 1 and Options().under(launch).failure_guard:
        recorder.begin_stage("monitor")
        assert own.rendezvous is not None
        recorder.update(**monitor.try_guard(own, launch, own.rendezvous.exchange))

    recorder.begin_stage("connect")
    startup.make_group(own, backend, timeout)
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
    on_cpu = compute.on_cpu()  # A GPU's rank needs a core too, to launch its kernels.
    recorder.update(core_share=on_cpu.pop("core_share"))
    recorder.update(**compute.on_gpu(device) if device.type == "cuda" else on_cpu)
    asking.join(seconds / 2)  # Slurm's silence must not make this stage time out.

    recorder.begin_stage("finish")
    collectives.barrier(device)
    own.leave_group()
    recorder.begin_stage("done")


def _ask_slurm(launch: Launch, recorder: Recorder) -> None:
    if launch.rank == 0 and (job := slurm_job.own_job()):
        for fields in slurm_job.ask_slurm(job):
            recorder.update(**fields)


def _start(launch: Launch, recorder: Recorder, backend: str, timeout: timedelta) -> script.DistInfo:
    try:
        return script.start(launch, Options(configure_logging=False, failure_guard=False), backend, timeout)
    except Exception:
        if launch.rank == 0 and launch.main_port and session.current().rendezvous is None:
            recorder.update(is_port_taken=address.is_port_taken(launch.main_port))
        raise
