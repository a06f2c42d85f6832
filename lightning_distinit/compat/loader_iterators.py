"""The iterators of torch's DataLoader, and of loaders that derive from it, such as torchdata's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import dataloader

from lightning_distinit.compat.patching import patch


def around_start_of_workers(undo: ExitStack, prepare: Callable[[ExitStack, Any], None]) -> None:
    """Call ``prepare(stack, loader)`` before any loader starts workers, and close the stack once it has.

    A hand-written loop never shows us its loaders. Every iterator begins its constructor with the base
    class's, and ends it with ``_reset``.
    """
    base: Any = getattr(dataloader, "_BaseDataLoaderIter", None)
    if not hasattr(base, "_reset"):
        return
    stock_init, stock_reset = base.__init__, base._reset
    starting: WeakKeyDictionary[object, ExitStack] = WeakKeyDictionary()

    @wraps(stock_init)
    def init(iterator: object, loader: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(iterator, loader, *args, **kwargs)
        if loader.num_workers:
            prepare(starting.setdefault(iterator, ExitStack()), loader)

    @wraps(stock_reset)
    def reset(iterator: object, *args: Any, **kwargs: Any) -> None:
        if stack := starting.pop(iterator, None):
            stack.close()
        stock_reset(iterator, *args, **kwargs)

    patch(undo, base, "__init__", init)
    patch(undo, base, "_reset", reset)
