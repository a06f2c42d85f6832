"""The order of DDP's gradients in its buckets, which decides how a sum over three or more ranks is rounded.

DDP's first step uses a guessed order, and later steps the order in which the gradients were ready. A resumed
job must use that second order from its first step on.
"""

import re
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_ORDER_KEYS = ("rebuilt_per_bucket_param_indices", "prev_iteration_grad_ready_order_indices")


def order_matters(model: Any) -> bool:
    if not isinstance(model, DistributedDataParallel):
        return False
    return model.process_group.size() > 2 and (model.static_graph or not model.find_unused_parameters)


def gradient_order(model: Any) -> list[int]:
    """From DDP's own statistics. It is empty if they don't say."""
    if not any(key in model._get_ddp_logging_data() for key in _ORDER_KEYS):
        # They are a step behind, and manual optimization counts no steps at all.
        if not model.require_backward_grad_sync:
            model.reducer.prepare_for_forward()
        model.logger.set_runtime_stats_and_log()
    data = model._get_ddp_logging_data()
    return [int(n) for n in re.findall(r"\d+", next((data[key] for key in _ORDER_KEYS if key in data), ""))]


def set_gradient_order(model: Any, order: list[int]) -> bool:
    """Reduce empty gradients once in this order, on every rank. Returns whether that was possible."""
    if not (hasattr(model, "_build_params_for_reducer") and hasattr(model.reducer, "_autograd_hook")):
        return False
    parameters, sparse = model._build_params_for_reducer()
    is_ordinary = not (
        model.static_graph or model._comm_hooks or model._delay_all_reduce_params or any(sparse)
    )
    has_optimizers = any(hasattr(one, "_in_backward_optimizers") for one in parameters)
    if not is_ordinary or has_optimizers or sorted(order) != list(range(len(parameters))):
        return False

    def mark_ready(_: torch.Tensor) -> None:  # DDP can only do this inside a backward pass.
        for index in order:
            model.reducer._autograd_hook(index)

    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    start = torch.zeros((), device=parameters[0].device, requires_grad=True)
    start.register_hook(mark_ready)  # type: ignore[no-untyped-call]
    start.backward()  # type: ignore[no-untyped-call]
    for one in parameters:
        one.grad = None
    return True
