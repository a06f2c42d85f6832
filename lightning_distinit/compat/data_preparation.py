"""The places where one rank prepares data while the others wait. No library has a hook around them."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from lightning_distinit.compat.patching import patch, patch_method

_Block = Callable[[], AbstractContextManager[object]]

#: Module, class and context manager.
_FIRST_BLOCKS = (
    ("accelerate.state", "PartialState", "main_process_first"),
    ("accelerate.state", "PartialState", "local_main_process_first"),
    ("transformers.training_args", "TrainingArguments", "main_process_first"),
    ("lightning.fabric.fabric", "Fabric", "rank_zero_first"),
    ("lightning_fabric.fabric", "Fabric", "rank_zero_first"),
)


def surround_prepare_data(undo: ExitStack, trainer: Any, block: _Block) -> None:
    """Run the ``prepare_data`` of the module and the data module in ``block``, on local rank 0."""
    connector: Any = getattr(trainer, "_data_connector", None)
    original: Any = getattr(connector, "prepare_data", None)

    def prepare_data(*args: Any, **kwargs: Any) -> Any:
        with block() if trainer.local_rank == 0 else nullcontext():
            return original(*args, **kwargs)

    patch_method(undo, connector, "prepare_data", prepare_data)


def surround_first_blocks(undo: ExitStack, block: _Block, is_new: Callable[[object], bool]) -> None:
    """Run the body of ``main_process_first`` and its like in ``block``.

    That holds on every rank. One that counted fewer CPUs there might not find the first rank's cache. It
    patches the libraries that have been imported, and each method only if ``is_new`` accepts it.
    """
    for module, name, method in _FIRST_BLOCKS:
        owner = getattr(sys.modules.get(module), name, None)
        if hasattr(owner, method) and is_new((owner, method)):
            patch(undo, owner, method, _surrounded(getattr(owner, method), block))


def _surrounded(original: Callable[..., Any], block: _Block) -> object:
    @contextmanager
    @functools.wraps(original)
    def in_turn(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with original(*args, **kwargs) as value, block():
            yield value

    return in_turn
