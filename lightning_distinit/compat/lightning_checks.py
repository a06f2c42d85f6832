"""Patches of the checks that Lightning makes where it calls no hook of a strategy or a plugin.

Each takes the name of one of Lightning's packages, and does nothing if the patched name has gone from it.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lightning_distinit.compat.patching import patch

_BATCH_SIZE_FINDER = (".tuner.tuning", ".callbacks.batch_size_finder")


def allow_batch_size_finder(undo: ExitStack, package: str, is_allowed: Callable[[Any], bool]) -> None:
    """Let the batch size finder run with a strategy that ``is_allowed``.

    The finder refuses any ``DDPStrategy`` by its class, though with one rank there is no other rank that an
    out-of-memory error could leave waiting. Only the finder gets our answer: Lightning also chooses samplers
    by it, and they must stay those of ``DDPStrategy``.
    """
    connector = import_module(f"{package}.trainer.connectors.accelerator_connector")._AcceleratorConnector
    stock = vars(connector).get("is_distributed")

    def is_distributed(self: Any) -> bool:
        # A variable for this frame would be a cycle, which keeps the callers' loaders and their workers.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return not (caller.endswith(_BATCH_SIZE_FINDER) and is_allowed(self.strategy)) and stock.fget(self)

    if stock is not None:
        patch(undo, connector, "is_distributed", property(is_distributed))


def drop_unfinished_backward(model: object) -> None:
    """After the finder has run out of memory in a backward pass, DDP would refuse every later forward."""
    reducer: Any = getattr(model, "reducer", None)
    if hasattr(reducer, "_check_reducer_finalized") and hasattr(reducer, "_reset_state"):
        try:
            reducer._check_reducer_finalized()
        except RuntimeError:
            reducer._reset_state()


def add_to_missing_gpus_error(undo: ExitStack, fabric: str, hint: str) -> None:
    """Lightning refuses more ``devices`` than this process sees before it has asked us anything."""
    parser = import_module(f"{fabric}.utilities.device_parser")
    stock = getattr(parser, "_sanitize_gpu_ids", None)

    def sanitize(*args: Any, **kwargs: Any) -> Any:
        assert stock is not None
        try:
            return stock(*args, **kwargs)
        except import_module(f"{fabric}.utilities.exceptions").MisconfigurationException as error:
            error.args = (f"{error}\n{hint}",)
            raise

    if stock is not None:
        patch(undo, parser, "_sanitize_gpu_ids", sanitize)


def check_fabrics_strategy(undo: ExitStack, fabric: str, check: Callable[[Any, Any], None]) -> None:
    """Call ``check(environment, strategy)`` once a ``Fabric`` has chosen both.

    With a one-device strategy, Fabric never asks the cluster environment anything.
    """
    connector = import_module(f"{fabric}.connector")._Connector
    stock = getattr(connector, "_lazy_init_strategy", None)

    def init_strategy(self: Any) -> None:
        assert stock is not None
        stock(self)
        check(self.cluster_environment, self.strategy)

    if stock is not None:
        patch(undo, connector, "_lazy_init_strategy", init_strategy)
