"""A message's form on a connection: one line of JSON.

Nothing that is read is ever unpickled or run. A line is checked against its class's annotations on arrival.
"""

import json
from dataclasses import fields
from functools import lru_cache
from typing import Any, get_args

from lightning_distinit.monitor.messages import Message

_CLASSES = {kind.__name__: kind for kind in Message.__subclasses__()}


def encode(message: Message) -> bytes:
    return json.dumps({"type": type(message).__name__, **vars(message)}, default=vars).encode() + b"\n"


@lru_cache(maxsize=64)  # Most ranks of a large job say the same thing.
def decode(line: bytes) -> Message | None:
    """``None`` unless the line is a known message, with every field present and of its type."""
    try:
        values = json.loads(line)
        message: Message = _checked(values, _CLASSES[values["type"]])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return message


def _checked(value: Any, annotation: Any) -> Any:
    if type(value) is annotation or (annotation is float and type(value) is int):
        return value
    if type(value) is list and (arguments := get_args(annotation)):
        return tuple([item if type(item) is arguments[0] else _checked(item, arguments[0]) for item in value])
    if type(value) is dict:  # Unless the annotation is a dataclass, this raises a TypeError too.
        return annotation(*[_checked(value[field.name], field.type) for field in fields(annotation)])
    raise TypeError(value)
