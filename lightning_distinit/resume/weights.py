"""Notices when a model holds other weights, such as their moving average, or has frozen others."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_distinit.resume.fingerprints import fingerprint

_TENSORS = 8


def summarize(model: Any) -> dict[str, int | None]:
    """A sharded model gets no fingerprint, as its parameters are gathered at some times and not at others."""
    return {
        "trainable": sum(one.requires_grad for one in model.parameters()),
        "fingerprint": weights_fingerprint(model) if isinstance(model, DistributedDataParallel) else None,
    }


def differences(saved: dict[str, int | None], model: Any, *, is_epoch_over: bool) -> list[str]:
    """How a resumed model differs from its summary. A new epoch's hooks may yet unfreeze its parameters."""
    now = summarize(model)
    if now["trainable"] != saved["trainable"]:
        return [] if is_epoch_over else ["other parameters are frozen than when it was saved"]
    if len({now["fingerprint"], saved["fingerprint"]} - {None}) > 1:
        return ["the weights that were loaded are not those that were in training"]
    return []


def weights_fingerprint(model: torch.nn.Module) -> int:
    """Of a few of this rank's trainable parameters, the first and the last among them."""
    trainable = [one for one in model.parameters() if one.requires_grad]
    chosen = trainable[:: len(trainable) // _TENSORS + 1] + trainable[-1:]
    with torch.no_grad():
        return fingerprint([one.to_local() if hasattr(one, "to_local") else one for one in chosen])
