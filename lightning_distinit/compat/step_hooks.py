"""Two moments in a step that torch has no public hook for."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from lightning_distinit.compat.patching import patch

#: A Trainer puts every iterable into a CombinedLoader.
_ITERATORS = (
    ("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
    ("lightning.pytorch.utilities", "CombinedLoader"),
    ("pytorch_lightning.utilities", "CombinedLoader"),
)


def around_loading(undo: ExitStack, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Surround each fetch of a batch. A hand-written loop never shows us its loaders."""
    for module, name in _ITERATORS:
        kind = getattr(sys.modules.get(module), name, None)
        if stock := getattr(kind, "__next__", None):
            patch(undo, kind, "__next__", _inside(context, stock))


def _inside(context: Callable[[], AbstractContextManager[None]], stock: Callable[[Any], Any]) -> Any:
    def fetch(iterator: object) -> Any:
        with context():
            return stock(iterator)

    return fetch


def around_gradient_wait(
    undo: ExitStack, parameter: torch.Tensor, before: Callable[[], None], after: Callable[[], None]
) -> None:
    """Surround DDP's wait for the other ranks' gradients, in each backward pass that reaches the parameter.

    That wait is a callback which autograd runs once all gradients are computed. DDP queues it after every
    parameter's hooks have run, and callbacks run in the order in which they were queued.
    """
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    if (queue := getattr(engine, "queue_callback", None)) is None:
        return

    def on_gradients_computed() -> None:
        before()
        queue(after)

    def on_gradient(_: torch.Tensor) -> None:
        if not torch.compiler.is_compiling():
            queue(on_gradients_computed)

    undo.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)  # type: ignore[no-untyped-call]
