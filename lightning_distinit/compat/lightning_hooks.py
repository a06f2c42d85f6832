"""Which hook a Trainer is in, and a way to call a hook again for only those who had not yet heard of it."""

import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lightning_distinit.compat.patching import patch_method

#: The name under which a LightningModule is listed beside callbacks.
MODULE = "LightningModule"
_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")


@dataclass(frozen=True)
class RunningHook:
    """A hook that the Trainer has called, and that has not returned."""

    name: str
    owner: object
    """The callback that is at work, or else the module."""


def running_hook(trainer: Any) -> RunningHook | None:
    """The outermost one. Only the stack knows which callback is at work, and it costs nothing per step."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in _CALLERS and (names := frame.f_locals).get("trainer") is trainer:
            found = RunningHook(names["hook_name"], names.get("callback", names.get("pl_module")))
    return found


def pending_after(trainer: Any, hook: RunningHook) -> list[str]:
    """The names of those who implement this hook, and whose turn comes later."""
    listeners = _listeners(trainer, hook.name)
    turn = next((n for n, one in enumerate(listeners) if one is hook.owner), len(listeners))
    bar = callback_class(trainer, "ProgressBar")
    return [
        name_of(trainer, one)
        for one in listeners[turn + 1 :]
        if not isinstance(one, bar) and not _is_empty(getattr(one, hook.name))
    ]


def restrict(
    undo: ExitStack, trainer: Any, hook: str, names: Collection[str] | None, on_error: Callable[[str], None]
) -> None:
    """Let a hook reach only ``names``, or all. Exceptions go to ``on_error``, except those from saving."""

    def guarded(listener: Any) -> Callable[..., None]:
        name, method = name_of(trainer, listener), getattr(listener, hook)

        def call(*args: Any) -> None:
            try:
                if names is None or name in names:
                    method(*args)
            except Exception as error:
                if isinstance(listener, callback_class(trainer, "Checkpoint")):
                    raise
                on_error(f"{name}.{hook} raised {error!r}")

        return call

    for one in _listeners(trainer, hook):
        patch_method(undo, one, hook, guarded(one))


def call_callbacks(trainer: Any, hook: str, *args: Any) -> None:
    sys.modules[type(trainer.fit_loop).__module__].call._call_callback_hooks(trainer, hook, *args)


def name_of(trainer: Any, listener: Any) -> str:
    return MODULE if listener is trainer.lightning_module else str(listener.state_key)


def callback_class(trainer: Any, name: str) -> Any:
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return getattr(import_module(f"{package}.callbacks"), name)


def inherits(trainer: Any, callback: object, name: str, *methods: str) -> bool:
    """Whether the callback is of this class of Lightning's, and has replaced none of these methods."""
    kind = callback_class(trainer, name)
    return isinstance(callback, kind) and all(
        getattr(getattr(callback, method, None), "__func__", None) is getattr(kind, method, kind)
        for method in methods
    )


def _listeners(trainer: Any, hook: str) -> list[Any]:
    """In the order of their turns."""
    monitoring = (callback_class(trainer, "EarlyStopping"), callback_class(trainer, "Checkpoint"))
    last = [one for one in trainer.callbacks if hook == "on_train_epoch_end" and isinstance(one, monitoring)]
    return [*(one for one in trainer.callbacks if one not in last), trainer.lightning_module, *last]


def _is_empty(method: Any) -> bool:
    """Whether it is the placeholder in one of Lightning's base classes."""
    return getattr(method, "__qualname__", "").partition(".")[0] in ("Callback", "ModelHooks")
