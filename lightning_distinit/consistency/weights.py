"""Fingerprints of the parameters that DDP is meant to keep equal on all ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_distinit.compat import ddp_replicas

_VALUES, _MOST_TENSORS = 256, 1024
#: Ranks with other hardware or thread counts round differently, and that adds up over many steps.
_ROUNDING = 1e-4
#: Where Fabric's wrapper keeps DDP. It is only left out of the names that the user reads.
_IN_FABRIC = "_forward_module"


def replicated(model: object) -> dict[str, torch.Tensor]:
    """By name. Buffers, and frozen, ignored or sharded parameters, may differ between ranks."""
    if not isinstance(model, torch.nn.Module):
        return {}
    wrappers = [("", model)] if isinstance(model, DistributedDataParallel) else model.named_modules()
    return {
        f"{path.removesuffix(_IN_FABRIC)}.{name}".replace("..", ".").lstrip("."): one
        for path, ddp in wrappers
        if isinstance(ddp, DistributedDataParallel) and ddp_replicas.keeps_all_ranks_equal(ddp)
        for name, one in ddp.module.named_parameters()
        if one.requires_grad and name not in ddp_replicas.ignored(ddp)
    }


def fingerprints(tensors: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """For each, a weighted sum of a sample of its values, and how far rounding alone could move that.

    Unlike a hash, it tells a small difference from a large one.
    """
    factors, found = np.cos(np.arange(2.0 * _VALUES) ** 2), {}
    with np.errstate(all="ignore"):
        for name, sample in samples(tensors).items():
            values = sample.astype(np.float64)
            total, size = (values * factors[: len(values)]).sum(), np.sqrt((values * values).sum())
            rounding = max(_ROUNDING, torch.finfo(tensors[name].dtype).eps)
            found[name] = float(f"{total:.8g}"), float(f"{rounding * size:.2g}")
    return found


def samples(tensors: Mapping[str, Any]) -> dict[str, "np.ndarray[Any, Any]"]:
    """Evenly spaced values of each tensor that can be read. It waits for each device only once."""
    names = [name for name, one in tensors.items() if _is_readable(one)]
    names = names[:: len(names) // _MOST_TENSORS + 1]
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name in names:
        sample = _sample(tensors[name].detach())
        by_device.setdefault(sample.device, {})[name] = sample.to(torch.float32, copy=True)
    found = {}
    for on_device in by_device.values():
        values, start = torch.cat(list(on_device.values())).cpu().numpy(), 0
        for name, sample in on_device.items():
            found[name], start = values[start : start + len(sample)], start + len(sample)
    return {name: found[name] for name in names}


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in any memory format, with no copy of the whole tensor."""
    stride = (tensor.numel() // _VALUES) | 1  # An even stride could see only a few columns.
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))


def _is_readable(value: object) -> bool:
    """A subclass, such as ``DTensor``, may run collectives, or hold only this rank's part."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not value.is_meta
    )
