"""The moments in a step that torch has no public hook for: loading a batch, and DDP's waits."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_distinit.compat.compiler import never_compiled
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
    def call(instance: object) -> Any:
        with context():
            return stock(instance)

    return call


def ddp_models(undo: ExitStack) -> "WeakSet[DistributedDataParallel]":
    """A set that gains each model which is wrapped from now on."""
    models: WeakSet[DistributedDataParallel] = WeakSet()

    def on_submodule(parent: object, *_: object) -> None:
        if not torch.compiler.is_compiling() and isinstance(parent, DistributedDataParallel):
            models.add(parent)

    undo.callback(register_module_module_registration_hook(on_submodule).remove)
    return models


def around_buffer_wait(
    undo: ExitStack,
    models: Iterable[DistributedDataParallel],
    context: Callable[[], AbstractContextManager[None]],
) -> None:
    """Surround the broadcast of buffers, such as BatchNorm's, with which DDP begins a forward pass.

    The patch is on the class, because one on a model would keep it alive after the script has dropped it.
    """
    has_buffers = any(getattr(model, "modules_buffers", None) for model in models)
    if has_buffers and (stock := getattr(DistributedDataParallel, "_sync_buffers", None)):
        patch(undo, DistributedDataParallel, "_sync_buffers", never_compiled(_inside(context, stock)))


def around_gradient_wait(
    undo: ExitStack, model: DistributedDataParallel, before: Callable[[], None], after: Callable[[], None]
) -> None:
    """Surround DDP's wait for the other ranks' gradients.

    That wait is a callback which autograd runs once all gradients are computed. DDP queues it after every
    parameter's hooks have run, and callbacks run in the order in which they were queued.
    """
    queue = getattr(getattr(torch.autograd.Variable, "_execution_engine", None), "queue_callback", None)
    if queue is None or not _may_change_hooks():
        return
    last_pass = None

    def on_gradients_computed() -> None:
        before()
        queue(after)

    def on_gradient(_: torch.Tensor) -> None:
        nonlocal last_pass
        if not torch.compiler.is_compiling() and (now := torch._C._current_graph_task_id()) != last_pass:
            last_pass = now
            with suppress(RuntimeError):  # A library has called the hook by itself, outside a backward pass.
                queue(on_gradients_computed)

    plain = (one for one in model.parameters() if type(one) is torch.nn.Parameter and one.requires_grad)
    may_be_unused = model.find_unused_parameters or model.static_graph
    for parameter in islice(plain, None if may_be_unused else 1):
        undo.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)  # type: ignore[no-untyped-call]


def _may_change_hooks() -> bool:
    """Not from an optimizer that steps inside the backward pass, nor if that pass would be compiled again."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return torch._C._current_graph_task_id() == -1 and not counters.get("compiled_autograd")
