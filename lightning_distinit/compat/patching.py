"""Replaces an attribute, and arranges for it to be put back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


def patch(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    """If somebody else replaces the attribute later, the undo leaves their value in place."""
    had_own, before = name in vars(owner), vars(owner).get(name)

    def restore() -> None:
        if vars(owner).get(name) is not value:
            return
        if had_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)

    setattr(owner, name, value)
    undo.callback(restore)


def patch_method(undo: ExitStack, instance: Any, name: str, function: Callable[..., Any]) -> None:
    """Replace a method of one instance, if the instance has it."""
    if hasattr(instance, name):
        # A bound method is pickled by its function's name, which a decorator may have changed.
        original = vars(instance).get(name) or partial(_call_class_method, instance, name)
        patch(undo, instance, name, _Method(function, original))


def _call_class_method(instance: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(instance), name)(instance, *args, **kwargs)


class _Method:
    """A replaced method. Users pickle Trainers during a run, and the copy gets the original method."""

    def __init__(self, function: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._function, self._original = function, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._original,)
