"""Leaves a step's ``prog_bar=True`` metrics on the device until somebody reads them.

Lightning turns them into numbers on every rank, several times a step, and each time it waits for the GPU.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

import torch

from lightning_distinit.compat import lightning_hooks
from lightning_distinit.compat.patching import patch, patch_method

_TO_NUMBERS = "convert_tensors_to_scalars"
#: A bar that redraws less often waits for the GPU then, so that it doesn't show old values.
_MOST_STEPS_BETWEEN_REDRAWS = 4


def defer(undo: ExitStack, trainer: Any, has_failed: Callable[[], bool]) -> None:
    """``trainer.progress_bar_metrics`` still holds the latest numbers. Only Lightning's own bars may lag."""
    connector: Any = getattr(trainer, "_logger_connector", None)
    stock = getattr(type(connector), "progress_bar_metrics", None)
    if not isinstance(stock, property) or not hasattr(connector, "_progress_bar_metrics"):
        return
    reader = _Reader(trainer.strategy.root_device)

    def read(asked: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = stock.__get__(asked)
        return reader.read(metrics) if asked is connector else metrics

    def convert_the_rest() -> None:
        """After a failure the GPU may raise or never answer, which would hide the cause."""
        metrics = connector._progress_bar_metrics
        metrics.update(as_numbers({n: x for n, x in metrics.items() if not (_is_on_gpu(x) and has_failed())}))

    undo.callback(convert_the_rest)
    patch(undo, type(connector), "progress_bar_metrics", property(read))
    batches = trainer.fit_loop.epoch_loop
    for loop in (batches, batches.val_loop, trainer.validate_loop, trainer.test_loop):
        _keep_tensors(undo, getattr(loop, "_results", None))
    bar = trainer.progress_bar_callback
    for name in ("TQDMProgressBar", "RichProgressBar"):
        if lightning_hooks.inherits(trainer, bar, name, "on_train_batch_end"):
            patch_method(undo, bar, "on_train_batch_end", partial(reader.redraw, bar.on_train_batch_end))


def as_numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value.item() if torch.is_tensor(value) else value for name, value in metrics.items()}


def _is_on_gpu(value: object) -> bool:
    return torch.is_tensor(value) and value.is_cuda


def _keep_tensors(undo: ExitStack, results: Any) -> None:
    """For a step's metrics, run Lightning's own method with a conversion that does nothing."""
    stock = getattr(type(results), "metrics", None)
    if not isinstance(stock, FunctionType) or (convert := stock.__globals__.get(_TO_NUMBERS)) is None:
        return

    def keep(value: torch.Tensor) -> Any:
        """A copy, because callbacks get the tensor too. Lightning raises for one that is no number."""
        return value.detach().clone() if value.numel() == 1 else convert(value)

    keeping = FunctionType(
        stock.__code__, {**stock.__globals__, _TO_NUMBERS: keep}, closure=stock.__closure__
    )
    patch_method(undo, results, "metrics", lambda on_step: (keeping if on_step else stock)(results, on_step))


class _Reader:
    """Gives a bar that redraws after a step the newest numbers that have reached the host."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_redrawing, self._unread_steps = device, False, 0
        self._arrived: dict[str, Any] = {}
        self._copies: dict[str, Any] = {}
        self._copied: Any = None  # The event that follows the copies.

    def redraw(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._is_redrawing = True
        self._unread_steps += 1
        try:
            hook(*args, **kwargs)
        finally:
            self._is_redrawing = False

    def read(self, metrics: dict[str, Any]) -> dict[str, Any]:
        on_gpu = {
            name: one for name, one in metrics.items() if _is_on_gpu(one) and one.device == self._device
        }
        may_lag = self._is_redrawing and self._unread_steps <= _MOST_STEPS_BETWEEN_REDRAWS
        self._unread_steps = 0
        if not (may_lag and on_gpu and on_gpu.keys() <= self._arrived.keys()):
            metrics.update(as_numbers(metrics))
            self._arrived, self._copied = dict(metrics), None
            return metrics
        if self._copied is None or self._copied.query():
            self._arrived.update(as_numbers(self._copies) if self._copied else {})
            self._copies = {name: one.detach().to("cpu", non_blocking=True) for name, one in on_gpu.items()}
            self._copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
            self._copied.record(torch.cuda.current_stream(self._device))
        return as_numbers(metrics | {name: self._arrived[name] for name in on_gpu})
