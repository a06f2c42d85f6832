"""Accelerate's ``PartialState``, whose instances share one state. It has no hooks."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from accelerate import PartialState

from lightning_distinit.compat.patching import patch


def has_started() -> bool:
    """Whether Accelerate has already chosen this process's rank and device."""
    return bool(getattr(PartialState, "_shared_state", None))


def wrap_start(undo: ExitStack, wrapper: Callable[..., None]) -> None:
    """Call ``wrapper(constructor, state, ...)`` in place of the constructor that makes the process group."""
    original = PartialState.__init__

    @functools.wraps(original)
    def construct(state: PartialState, *args: Any, **kwargs: Any) -> None:
        if has_started():
            original(state, *args, **kwargs)
        else:
            wrapper(original, state, *args, **kwargs)

    patch(undo, PartialState, "__init__", construct)


def wait_on_gpu(undo: ExitStack, index: int) -> None:
    """Make ``wait_for_everyone`` use this GPU. Accelerate takes the local rank for the GPU's index."""

    def wait_for_everyone(state: PartialState) -> None:
        if state.num_processes > 1:
            dist.barrier(device_ids=[index])

    patch(undo, PartialState, "wait_for_everyone", wait_for_everyone)
