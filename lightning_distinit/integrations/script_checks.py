"""``check_consistency``, by which a hand-written loop gets the checks that a Trainer's hooks give."""

import uuid
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_distinit import session
from lightning_distinit.consistency import loaders, settings, weights
from lightning_distinit.consistency.checker import Checker, skipping_on_error
from lightning_distinit.consistency.findings import Facts
from lightning_distinit.errors import shorten
from lightning_distinit.integers import as_integer
from lightning_distinit.options import ConsistencyChecks
from lightning_distinit.parallel import collectives, world

_DEPTH, _MOST_PARTS = 4, 64


def check_consistency(*objects: object, step: int | None = None, **values: object) -> None:
    """Warn if the ranks disagree. Call it on every rank, as it waits for all of them.

    Args:
        objects: Models that DDP has wrapped, optimizers and loaders, in any number.
        step: The step that training goes on from. If it differs, all ranks raise a ``LaunchError``.
        values: Hyperparameters, as plain values, or as dictionaries, namespaces or configs of them.
    """
    for one in objects:
        if not (isinstance(one, torch.nn.Module) or _is_optimizer(one) or _is_loader(one)):
            raise TypeError(
                f"check_consistency got {shorten(repr(one))}, which is not a model, an optimizer or a"
                " DataLoader. Pass any other value by name, as in check_consistency(model, config=config)."
            )
    if step is not None and as_integer(step) is None:
        raise TypeError(f"step={shorten(repr(step))} is not a step. Pass an integer, or leave it out.")
    mode = session.current().consistency_checks
    if not mode or world.get_world_size() == 1:
        return
    world.require_group("check_consistency()")
    if checker := new_checker(mode):
        start = {} if step is None else {"position": f"step {as_integer(step)}"}
        checker.post("script", {"start": lambda: start, **topics_of(objects, values)})
    collectives.barrier()
    if checker:
        checker.report()


def new_checker(mode: ConsistencyChecks) -> Checker | None:
    """All ranks call this together, where they wait for each other anyway.

    torchrun keeps its store across restarts, so a group that the script has made on it may hold the keys of
    an attempt that crashed. Only the group itself can then tell the ranks which keys are theirs.
    """
    if not (mode and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    rendezvous = session.current().rendezvous
    has_new_store = rendezvous and rendezvous.group and rendezvous.group() is dist.group.WORLD
    name = None if has_new_store else collectives.broadcast(uuid.uuid4().hex)
    with skipping_on_error():
        return Checker(mode, name)
    return None


def topics_of(objects: Iterable[object], values: object = None) -> dict[str, Callable[[], Facts]]:
    """What there is to compare in these objects, also inside containers. Other kinds are passed over."""
    given = []
    with skipping_on_error():
        given = [part for one in objects for part in _parts(one, _DEPTH)]
    return {
        "settings": lambda: _settings(list(filter(_is_optimizer, given)), values),
        "data": lambda: _data(list(filter(_is_loader, given))),
        "weights": lambda: _weights([one for one in given if isinstance(one, torch.nn.Module)]),
    }


def _parts(value: object, depth: int) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth and len(value) <= _MOST_PARTS:  # A longer one holds data.
        for one in value.values() if isinstance(value, dict) else value:
            yield from _parts(one, depth - 1)


def _settings(optimizers: list[object], values: object) -> Facts:
    return settings.of_optimizers(optimizers) | settings.of_values(values or {})


def _data(given: list[object]) -> Facts:
    facts: dict[str, object] = {}
    for number, loader in enumerate(given, 1):
        name = f"the data of loader {number}" if len(given) > 1 else "the loader's data"
        facts |= loaders.of_loader(loader, name, world.get_world_size())
    return facts


def _weights(models: list[torch.nn.Module]) -> Facts:
    return weights.fingerprints(
        {
            f"{name} of model {number}" if len(models) > 1 else name: one
            for number, model in enumerate(models, 1)
            for name, one in weights.replicated(model).items()
        }
    )


def _is_optimizer(one: object) -> bool:
    """Fabric, Accelerate and DeepSpeed each have a wrapper of their own."""
    return isinstance(one, torch.optim.Optimizer) or hasattr(type(one), "param_groups")


def _is_loader(one: object) -> bool:
    """Fabric's wrapper has a copy of its loader's attributes."""
    return isinstance(one, DataLoader) or {"dataset", "batch_sampler"} <= set(getattr(one, "__dict__", ()))
