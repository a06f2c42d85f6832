"""Makes ``self.log`` cheaper, with the same results. Where Lightning lacks a name, its own code runs."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Number
from types import MethodType
from typing import Any

import torch

from lightning_distinit.compat.patching import patch

_TO_TENSOR = "_LightningModule__to_tensor"
#: The modules that inspect a hook's signature at every step.
_INSPECTING = ("core.module", "loops.training_epoch_loop", "loops.evaluation_loop")


def speed_up(undo: ExitStack, package: str) -> None:
    """The patches are on classes, so that a model which is copied or pickled meanwhile holds none."""
    results = sys.modules.get(f"{package}.trainer.connectors.logger_connector.result")
    _wrap(undo, getattr(results, "_ResultMetric", None), "to", _moving_only_if_elsewhere)
    _wrap(undo, sys.modules[package].LightningModule, _TO_TENSOR, _filling_numbers_in)
    for module in _INSPECTING:
        _wrap(undo, sys.modules.get(f"{package}.{module}"), "is_param_in_hook_signature", _cached)


def _wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    if stock := getattr(owner, name, None):
        patch(undo, owner, name, wrapper(stock))


def _moving_only_if_elsewhere(move: Callable[..., Any]) -> Callable[..., Any]:
    """Each call of ``self.log`` copies all of its entry's attributes, in search of tensors to move."""

    def to(entry: Any, *args: Any, **kwargs: Any) -> Any:
        value = getattr(entry, "value", None)
        is_there = isinstance(value, torch.Tensor) and args == (value.device,) and not kwargs
        return entry if is_there else move(entry, *args, **kwargs)

    return to


def _filling_numbers_in(convert: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Copying a number to the GPU waits for the GPU. A kernel that fills the number in does not."""

    def to_tensor(module: Any, value: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(value, Number) and module.device.type != "cpu" and not torch.compiler.is_compiling():
            dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
            rounded = torch.tensor(value, dtype=dtype, device="cpu").item()  # Or a huge number would raise.
            value = torch.full((), rounded, dtype=dtype, device=module.device)
        return convert(module, value, *args, **kwargs)

    return to_tensor


def _cached(inspect: Callable[..., bool]) -> Callable[..., bool]:
    answers: dict[object, bool] = {}

    def is_param_in_hook_signature(hook: Any, *args: Any, **kwargs: Any) -> bool:
        if torch.compiler.is_compiling() or not isinstance(hook, MethodType):
            return inspect(hook, *args, **kwargs)
        key = (hook.__func__, args, *kwargs.items())
        if key not in answers:
            answers[key] = inspect(hook, *args, **kwargs)
        return answers[key]

    return is_param_in_hook_signature
