"""Validates integer arguments, which may be NumPy's or torch's integers."""

import operator
from typing import Any

from lightning_distinit.errors import shorten


def as_integer(value: Any) -> int | None:
    """The value as an ``int``, or ``None`` if it is not an integer, such as ``True`` or ``2.0``."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def check_index(name: str, value: object, count: int, meaning: str) -> int:
    """Return the argument ``name`` as an integer in ``range(count)``, or raise a ValueError."""
    number = as_integer(value)
    if number is None or not 0 <= number < count:
        fix = f"Pass an integer from 0 to {count - 1}." if count > 1 else "Pass 0."
        raise ValueError(f"{name}={shorten(repr(value))} is not {meaning}. {fix}")
    return number
