"""Where a Trainer asks for its loaders, and where it has a sampler draw the indices that it deals out."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_distinit.compat.patching import patch_method

_Original = Callable[[], Any]


def around_loader_hooks(undo: ExitStack, trainer: Any, run: Callable[[str, _Original], Any]) -> None:
    """Call ``run(name, original)`` in place of a fit's ``train_dataloader`` and ``val_dataloader``."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):
        source: Any = getattr(loop, "_data_source", None)
        if original := getattr(source, "dataloader", None):
            patch_method(undo, source, "dataloader", partial(run, source.name, original))


def around_draw(undo: ExitStack, loader: object, run: Callable[[_Original], Any]) -> bool:
    """Call ``run(original)`` where the sampler that Lightning has wrapped draws, if the loader has one."""
    if original := getattr(holder := _holder(loader), "reset", None):
        patch_method(undo, holder, "reset", partial(run, original))
    return original is not None


def drawn_indices(loader: object) -> list[Any]:
    """What that sampler has last drawn, of which each rank takes its share."""
    return getattr(_holder(loader), "_sampler_list", None) or []


def _holder(loader: object) -> object:
    for owner in (getattr(loader, "batch_sampler", None), loader):
        holder = getattr(getattr(owner, "sampler", None), "dataset", None)
        if type(holder).__name__ == "_DatasetSamplerWrapper":
            return holder
    return None
