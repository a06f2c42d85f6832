"""loguru's configuration, which can be written but not read."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_distinit.compat.patching import patch


def wrap_patcher(undo: ExitStack, logger: Any, kind: type, wrap: Callable[[Any], object]) -> None:
    """Replace the patcher with ``wrap(patcher)``, unless it is a ``kind``. ``configure`` would drop it."""
    core: Any = getattr(logger, "_core", None)
    if hasattr(core, "patcher") and not isinstance(core.patcher, kind):
        patch(undo, core, "patcher", wrap(core.patcher))


def set_default_level(undo: ExitStack, logger: object, level: int) -> None:
    """Change the default handler in place. Replacing it would make the user's ``logger.remove(0)`` fail."""
    handler = getattr(getattr(logger, "_core", None), "handlers", {}).get(0)
    if getattr(handler, "_levelno", level) != level:
        patch(undo, handler, "_levelno", level)
