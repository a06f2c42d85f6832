"""Accelerate makes the process group itself, so we export torch's variables and place the process first."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState

from lightning_distinit import logs, session, startup
from lightning_distinit.compat import accelerate_state
from lightning_distinit.errors import LaunchError
from lightning_distinit.integrations import script, sharding
from lightning_distinit.integrations.script import DistInfo, ScriptStart
from lightning_distinit.launch import Launch
from lightning_distinit.options import Duration, Options, parse_duration
from lightning_distinit.parallel import seeding
from lightning_distinit.run import loop


@dataclass(frozen=True, kw_only=True)
class _Setup(ScriptStart):
    """A call of ``setup``, with what Accelerate's own start needs of it."""

    timeout: timedelta
    on_cpu: bool
    start: Callable[[], object]
    """Starts the rank with the same arguments."""
    is_deferred: bool = False
    """Whether that start is still to come."""


def setup(
    *,
    cpu: bool = False,
    timeout: Duration = startup.DEFAULT_TIMEOUT,
    seed: int | None = None,
    launcher: str | None = None,
    auto_requeue: bool = True,
    requeue_signal: int | str | None = None,
    **options: Any,
) -> DistInfo:
    """Join the job and take a device and its cores. Call it before ``Accelerator()``, which makes the group.

    A lone process with a GPU takes them only when ``Accelerator()`` is made, as it may yet fork ranks.

    Args:
        cpu: Train on the CPU even where there is a GPU.
        timeout: For the other ranks to arrive. Collectives have Accelerate's own.
        seed: For Python, NumPy and torch, the same on all ranks.
        launcher: Forces a launcher, as ``DISTINIT_LAUNCHER`` does.
        auto_requeue: Whether a Slurm job that reports its steps requeues itself on ``requeue_signal``.
        requeue_signal: By name or number. SIGUSR1 by default.
        options: Those of ``AffinityDDPStrategy``, except ``preemption_checkpoint``.
    """
    own, chosen = session.current(), Options.without_trainer(options)
    timeout = parse_duration("timeout", timeout)
    loop_config = loop.LoopConfig.parse(chosen, auto_requeue, requeue_signal)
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

    launch = script.read_launch(launcher)
    cpu = cpu or _is_set("ACCELERATE_USE_CPU")
    loop.prepare(own, loop_config)

    def start() -> None:
        _start_rank(script.read_launch(launcher), chosen, cpu, timeout, start)

    if not cpu and _may_fork_gpu_ranks(launch):
        if chosen.configure_logging:
            logs.configure_for(0)
        info = DistInfo(0, 1, 0, 1, 0, torch.device("cuda", 0), "nccl", launch.launcher)
        call = _Setup(info, chosen, timeout=timeout, on_cpu=False, start=start, is_deferred=True)
        own.script_starts["setup"] = call
    else:
        _start_rank(launch, chosen, cpu, timeout, start)
    if earlier is None:
        accelerate_state.wrap_start(own.undo, _start_state)
    return _latest_setup().info


def _may_fork_gpu_ranks(launch: Launch) -> bool:
    """If so, any question to CUDA, even ``is_available()``, would make it unusable in those ranks."""
    has_used_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    is_alone = launch.world_size == 1 and not launch.is_external
    return is_alone and not has_used_cuda and torch.cuda.device_count() > 0  # The count comes from NVML.


def _start_rank(
    launch: Launch, options: Options, cpu: bool, timeout: timedelta, start: Callable[[], object]
) -> None:
    own = session.current()
    backend = "nccl" if not cpu and torch.cuda.is_available() else "gloo"
    info = script.start(launch, options, backend, timeout)
    # Left to itself, Accelerate runs CPU ranks as independent copies.
    on_cpu = cpu or (info.world_size > 1 and backend == "gloo" and not torch.accelerator.is_available())
    if on_cpu:
        own.set_variables({"ACCELERATE_USE_CPU": "true"})
    elif backend == "nccl" and info.device.index != info.local_rank:
        # Accelerate takes the local rank for the GPU's index: for its device, for DDP and for barriers.
        wanted = {"ACCELERATE_TORCH_DEVICE": str(info.device), "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
        own.set_variables({name: value for name, value in wanted.items() if name not in os.environ})
        accelerate_state.wait_on_gpu(own.undo, info.device.index)
    own.script_starts["setup"] = _Setup(info, options, timeout=timeout, on_cpu=on_cpu, start=start)


def _start_state(start: Callable[..., None], state: PartialState, /, cpu: bool = False, **group: Any) -> None:
    """Surrounds Accelerate's first look at the job. ``PartialState()`` disregards ``ACCELERATE_USE_CPU``."""
    own, call = session.current(), _latest_setup()
    if call.is_deferred or call.is_inherited:  # As under notebook_launcher.
        call.start()
        call = _latest_setup()
    info = call.info
    if call.on_cpu and info.world_size > 1:
        group["backend"] = group.get("backend") or "gloo"  # MPI, where torch has it, needs mpirun.
    if _is_set("ACCELERATE_USE_DEEPSPEED") and info.device.type == "cuda" and not cpu:
        local_rank = int(os.environ.get("LOCAL_RANK") or info.local_rank)
        if problem := sharding.deepspeed_problem(local_rank, info.device):
            raise LaunchError(problem)
    with startup.on_rendezvous_store(own):
        start(state, cpu or call.on_cpu, **group)
    if (state.process_index, state.num_processes) != (info.rank, info.world_size):
        raise LaunchError(
            f"{info.launcher} started this process as rank {info.rank} of {info.world_size}, but"
            f" Accelerate runs it as rank {state.process_index} of {state.num_processes}, on {state.device}."
            " Call setup(cpu=True), or set DISTINIT_LAUNCHER=none for independent copies."
        )
    startup.adopt_group(own, call.timeout)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "y", "on", "t")


def _latest_setup() -> _Setup:
    call = session.current().script_starts["setup"]
    assert isinstance(call, _Setup)
    return call
