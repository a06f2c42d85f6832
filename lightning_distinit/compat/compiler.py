"""Keeps ``torch.compile`` out of our functions that a compiled step may call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """``torch.compiler.disable``, which would import the compiler at once. That takes seconds."""
    disable: Callable[[_Function], _Function] = getattr(torch, "_disable_dynamo", torch.compiler.disable)
    return disable(function)
