"""Pickles objects for another rank. Plain pickle would make the receiver open the sender's GPU."""

import io
import pickle
from typing import Any

import torch

from lightning_distinit.parallel.backends import current_gpu, group_device


def pickled(obj: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(obj)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Pickles CUDA tensors so that they load on the receiver's own device."""

    def reducer_override(self, obj: Any) -> Any:
        if not (isinstance(obj, torch.Tensor) and obj.is_cuda):
            return NotImplemented
        file = io.BytesIO()
        torch.save(obj, file)
        return _on_own_device, (file.getvalue(),)


def _on_own_device(saved: bytes) -> Any:
    device = torch.device("cpu")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        device = group_device() or current_gpu()
    return torch.load(io.BytesIO(saved), map_location=device, weights_only=False)
