"""Accelerate makes the process group itself, so we export torch's variables and place the process first."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState

from lightning_distinit import session, startup
from lightning_distinit.compat import accelerate_state
from lightning_distinit.errors import LaunchError
from lightning_distinit.integrations import script
from lightning_distinit.integrations.script import DistInfo, ScriptStart
from lightning_distinit.options import Options
from lightning_distinit.parallel import seeding


@dataclass(frozen=True, kw_only=True)
class _Setup(ScriptStart):
    """A call of ``setup``, with what Accelerate's own start needs of it."""

    timeout: timedelta
    on_cpu: bool
    repeat: Callable[[], object]


def setup(
    *,
    cpu: bool = False,
    timeout: timedelta = startup.DEFAULT_TIMEOUT,
    seed: int | None = None,
    launcher: str | None = None,
    **options: Any,
) -> DistInfo:
    """Join the job and take a device and its cores. Call it before ``Accelerator()``, which makes the group.

    Args:
        cpu: Train on the CPU even where there is a GPU.
        timeout: For the other ranks to arrive. Collectives have Accelerate's own.
        seed: For Python, NumPy and torch, the same on all ranks.
        launcher: Forces a launcher, as ``DISTINIT_LAUNCHER`` does.
        options: Those of ``AffinityDDPStrategy``, except ``preemption_checkpoint``.
    """
    own, chosen = session.current(), Options.without_trainer(options)
    script.check_timeout(timeout)
    earlier = own.script_starts.get("setup")
    is_done = earlier is not None and not earlier.is_inherited
    if not is_done and accelerate_state.has_started():
        raise LaunchError(
            "setup() was called too late: Accelerate has already chosen this process's rank and device. Call"
            " it before Accelerator(), PartialState() and TrainingArguments()."
        )
    if seed is not None:
        seeding.set_seed(seed)
    if earlier and is_done:
        return earlier.info

    repeat = partial(setup, cpu=cpu, timeout=timeout, launcher=launcher, **options)
    launch = script.read_launch(launcher)
    cpu = cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes", "y", "on", "t")
    backend = "nccl" if torch.cuda.is_available() and not cpu else "gloo"
    info = script.start(launch, chosen, backend, timeout)
    # Left to itself, Accelerate runs CPU ranks as independent copies.
    on_cpu = cpu or (info.world_size > 1 and backend == "gloo" and not torch.accelerator.is_available())
    if on_cpu:
        own.set_variables({"ACCELERATE_USE_CPU": "true"})
    elif backend == "nccl" and info.device.index != info.local_rank:
        # Accelerate takes the local rank for the GPU's index: for its device, for DDP and for barriers.
        wanted = {"ACCELERATE_TORCH_DEVICE": str(info.device), "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
        own.set_variables({name: value for name, value in wanted.items() if name not in os.environ})
        accelerate_state.wait_on_gpu(own.undo, info.device.index)
    if earlier is None:
        accelerate_state.wrap_start(own.undo, _start_state)
    own.script_starts["setup"] = _Setup(info, chosen, timeout=timeout, on_cpu=on_cpu, repeat=repeat)
    return info


def _start_state(start: Callable[..., None], state: PartialState, /, cpu: bool = False, **group: Any) -> None:
    """Surrounds Accelerate's first look at the job. ``PartialState()`` disregards ``ACCELERATE_USE_CPU``."""
    own = session.current()
    if _latest_setup().is_inherited:  # As under notebook_launcher.
        _latest_setup().repeat()
    call = _latest_setup()
    info = call.info
    if call.on_cpu and info.world_size > 1:
        group["backend"] = group.get("backend") or "gloo"  # MPI, where torch has it, needs mpirun.
    if info.world_size > 1 and not dist.is_initialized() and not own.is_first(("accelerate group", call.pid)):
        is_by_torch = not group.get("init_method") and "ACCELERATE_USE_DEEPSPEED" not in os.environ
        if own.rendezvous and is_by_torch:  # Our store has outlived the last group, and has its addresses.
            group |= {"store": own.rendezvous.new_store(), "rank": info.rank, "world_size": info.world_size}
    try:
        start(state, cpu or call.on_cpu, **group)
    except RuntimeError as error:
        startup.explain(own, error)
        raise
    if (state.process_index, state.num_processes) != (info.rank, info.world_size):
        raise LaunchError(
            f"{info.launcher} started this process as rank {info.rank} of {info.world_size}, but"
            f" Accelerate runs it as rank {state.process_index} of {state.num_processes}, on {state.device}."
            " Call setup(cpu=True), or set DISTINIT_LAUNCHER=none for independent copies."
        )
    startup.adopt_group(own, call.timeout)


def _latest_setup() -> _Setup:
    call = session.current().script_starts["setup"]
    assert isinstance(call, _Setup)
    return call
