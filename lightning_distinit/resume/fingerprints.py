"""A short number that tells one batch, or one batch's indices, from another."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch

_VALUES_PER_PART, _PARTS, _DEPTH = 256, 1024, 5


def fingerprint(batch: object) -> int:
    """The same in any process. It reads only a sample of a large batch."""
    return zlib.crc32(repr(list(islice(_readable_parts(batch, _DEPTH), _PARTS))).encode())


def _readable_parts(value: Any, depth: int) -> Iterator[object]:
    with suppress(Exception):  # Such as a sparse tensor, or a subclass that lacks an operation.
        yield from _parts(value, depth)


def _parts(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, torch.Tensor):
        yield _sample(value.detach().reshape(-1))
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            yield _sample(value.reshape(-1))
    elif isinstance(value, str | bytes):
        yield value[:_VALUES_PER_PART]
    elif isinstance(value, Number):
        yield str(value)
    elif depth:
        if not isinstance(value, list | tuple | Mapping):
            value = getattr(value, "__dict__", ())
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _readable_parts(part, depth - 1)


def _sample(flat: Any) -> object:
    return flat[:: (len(flat) // _VALUES_PER_PART) | 1].tolist()  # An even stride could see only padding.
