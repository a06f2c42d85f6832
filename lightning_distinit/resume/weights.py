"""Notices when a model holds other weights, such as their moving average, or has frozen others."""

import torch

from lightning_distinit.resume.fingerprints import fingerprint

_TENSORS = 8


def count_trainable(model: torch.nn.Module) -> int:
    return sum(one.requires_grad for one in model.parameters())


def weights_fingerprint(model: torch.nn.Module) -> int:
    """Of a few of this rank's trainable parameters, the first and the last among them."""
    trainable = [one for one in model.parameters() if one.requires_grad]
    chosen = trainable[:: len(trainable) // _TENSORS + 1] + trainable[-1:]
    with torch.no_grad():
        return fingerprint([one.to_local() if hasattr(one, "to_local") else one for one in chosen])
