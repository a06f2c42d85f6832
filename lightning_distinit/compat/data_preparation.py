"""The places where one rank prepares data while the others wait. No library has a hook around them."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from lightning_distinit.compat.patching import patch, patch_method

_Block = Callable[[], AbstractContextManager[None]]


def _is_first_in_fabric(fabric: Any, local: bool = False, *_: Any, **__: Any) -> bool:
    return bool((fabric.local_rank if local else fabric.global_rank) == 0)


def _is_first_in_transformers(arguments: Any, local: bool = True, *_: Any, **__: Any) -> bool:
    return bool((arguments.local_process_index if local else arguments.process_index) == 0)


#: Module, class and context manager, and a function of its arguments that says whether this rank goes first.
_GOING_FIRST: tuple[tuple[str, str, str, Callable[..., bool]], ...] = (
    ("accelerate.state", "PartialState", "main_process_first", lambda state: state.is_main_process),
    ("accelerate.state", "PartialState", "local_main_process_first", lambda s: s.is_local_main_process),
    ("transformers.training_args", "TrainingArguments", "main_process_first", _is_first_in_transformers),
    ("lightning.fabric.fabric", "Fabric", "rank_zero_first", _is_first_in_fabric),
)


def surround_prepare_data(undo: ExitStack, trainer: Any, block: _Block) -> None:
    """Run the ``prepare_data`` of the module and the data module in ``block``, on local rank 0."""
    connector: Any = getattr(trainer, "_data_connector", None)
    original: Any = getattr(connector, "prepare_data", None)

    def prepare_data(*args: Any, **kwargs: Any) -> Any:
        with block() if trainer.local_rank == 0 else nullcontext():
            return original(*args, **kwargs)

    patch_method(undo, connector, "prepare_data", prepare_data)


def surround_first_ranks(undo: ExitStack, block: _Block, is_new: Callable[[object], bool]) -> None:
    """Run the body of ``main_process_first`` and its like in ``block``, on the rank that goes first.

    It patches the libraries that have been imported, and each method only if ``is_new`` accepts it.
    """
    for module, name, method, is_first in _GOING_FIRST:
        owner = getattr(sys.modules.get(module), name, None)
        if hasattr(owner, method) and is_new((owner, method)):
            patch(undo, owner, method, _surrounded(getattr(owner, method), is_first, block))


def _surrounded(original: Callable[..., Any], is_first: Callable[..., bool], block: _Block) -> object:
    @contextmanager
    @functools.wraps(original)
    def going_first(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with original(*args, **kwargs) as value, block() if is_first(*args, **kwargs) else nullcontext():
            yield value

    return going_first
