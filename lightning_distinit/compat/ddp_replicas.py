"""Whether DDP keeps the ranks' parameters equal. torch has no public way to ask."""

from collections.abc import Collection
from typing import Any

import torch.distributed as dist

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
#: The modules whose communication hooks give every rank the same gradients.
_AVERAGING = (f"{_HOOKS}.default_hooks", f"{_HOOKS}.powerSGD_hook")


def keeps_all_ranks_equal(ddp: Any) -> bool:
    """Not so under local SGD, with a hook that we don't know, or if the names that would tell have gone."""
    hooks = getattr(ddp, "_comm_hooks", None)
    if hooks is None or not hasattr(ddp, "parameters_to_ignore") or not is_averaging(ddp):
        return False
    return dist.get_world_size(ddp.process_group) == dist.get_world_size() and all(
        getattr(hook, "__module__", None) in _AVERAGING
        and (state is None or isinstance(state, dist.ProcessGroup) or type(state).__module__ in _AVERAGING)
        for hook, state in hooks
    )


def is_averaging(model: object) -> bool:
    """False inside DDP's ``no_sync()``. It avoids ``getattr``, which is slow on DeepSpeed's engine."""
    return bool(vars(model).get("require_backward_grad_sync", True))


def ignored(ddp: Any) -> Collection[str]:
    names: Collection[str] = ddp.parameters_to_ignore
    return names
