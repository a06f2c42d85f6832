"""Random number generators, and their states as plain data that ``weights_only=True`` can load."""

import random
from collections import deque
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

#: Generators, or their states, by name.
Generators = Mapping[str, Any]
States = dict[str, Any]

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_NOT_SEARCHED = (type, ModuleType, torch.Tensor, random.SystemRandom)
_NAMES_NOT_SEARCHED = ("trainer", "_trainer", "_iterator")
_MOST_OBJECTS, _LONGEST_CONTAINER = 500, 64


def global_generators() -> Generators:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def generators_of(owner: object) -> Generators:
    """The global generators, and those that ``owner`` holds, as a loader does in its sampler or transforms.

    Each is named for the attributes that lead to it, so that another process finds it again.
    """
    found, seen, queue = dict(global_generators()), {id(owner)}, deque([("", owner)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, parent = queue.popleft()
        for name, child in _children(parent):
            if id(child) in seen or name in _NAMES_NOT_SEARCHED or issubclass(type(child), _NOT_SEARCHED):
                continue
            if issubclass(type(child), _KINDS):
                found[f"{path}.{name}"] = child
            elif type(child) in (list, tuple, dict) or type(child).__dictoffset__:
                queue.append((f"{path}.{name}", child))
            else:
                continue
            seen.add(id(child))
    return found


def get_states(generators: Generators) -> States:
    return {name: _get_state(generator) for name, generator in generators.items()}


def set_states(generators: Generators, states: States) -> None:
    for name in generators.keys() & states.keys():
        _set_state(generators[name], states[name])


def share_equal_states(data: Any, seen: dict[Any, Any]) -> Any:
    """``data`` with one object for equal generator states. Pickle stores it once, and zlib would not."""
    if type(data) is dict:
        return {name: share_equal_states(part, seen) for name, part in data.items()}
    if type(data) not in (list, tuple, bytes):
        return data
    if type(data) is bytes or (len(data) > _LONGEST_CONTAINER and set(map(type, data)) == {int}):
        return seen.setdefault((type(data), tuple(data)), data)
    return type(data)(share_equal_states(part, seen) for part in data)


def device_state(device: torch.device) -> bytes | None:
    """The state of a GPU's generator. Reading it doesn't wait for the GPU."""
    read = getattr(getattr(torch, device.type, None), "get_rng_state", None)
    return read(device).numpy().tobytes() if read else None


def set_device_state(device: torch.device, state: bytes | None) -> None:
    if state and (write := getattr(getattr(torch, device.type, None), "set_rng_state", None)):
        write(torch.frombuffer(bytearray(state), dtype=torch.uint8), device)


def _children(parent: Any) -> Iterable[tuple[Any, Any]]:
    if type(parent) not in (list, tuple, dict):
        return list(getattr(parent, "__dict__", {}).items())
    if len(parent) > _LONGEST_CONTAINER:  # Samples, not settings.
        return ()
    return list(parent.items() if isinstance(parent, dict) else enumerate(parent))


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
