"""Start a Lightning job right under any launcher.

Importing this package loads no torch: each name is loaded when first used. All that it changes is to add
our strategies' names to the registries of a Lightning that is already imported.
"""

import sys as _sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_distinit import registry as _registry

if TYPE_CHECKING:
    from lightning_distinit.errors import LaunchError
    from lightning_distinit.integrations.lightning import (
        AffinityDDPStrategy,
        AffinityFSDPStrategy,
        AffinityModelParallelStrategy,
        SlurmAutoEnv,
    )
    from lightning_distinit.integrations.script import DistInfo
    from lightning_distinit.integrations.script_checks import check_consistency
    from lightning_distinit.integrations.steps import end_step
    from lightning_distinit.integrations.torch import init, shutdown
    from lightning_distinit.integrations.trainer_strategy import AffinityMixin
    from lightning_distinit.logs import configure_logging
    from lightning_distinit.parallel.collectives import all_gather, barrier, broadcast, gather
    from lightning_distinit.parallel.layout import Layout
    from lightning_distinit.parallel.seeding import set_seed
    from lightning_distinit.parallel.streams import SideStream
    from lightning_distinit.parallel.world import get_rank, get_world_size, is_distributed, is_main, main_only
    from lightning_distinit.placement.device import Device

__version__ = "0.2.0"
__all__ = [
    "AffinityDDPStrategy",
    "AffinityFSDPStrategy",
    "AffinityMixin",
    "AffinityModelParallelStrategy",
    "Device",
    "DistInfo",
    "LaunchError",
    "Layout",
    "SideStream",
    "SlurmAutoEnv",
    "all_gather",
    "barrier",
    "broadcast",
    "check_consistency",
    "configure_logging",
    "end_step",
    "gather",
    "get_rank",
    "get_world_size",
    "init",
    "is_distributed",
    "is_main",
    "main_only",
    "set_seed",
    "shutdown",
]

_HOMES = {
    "AffinityDDPStrategy": "integrations.lightning",
    "AffinityFSDPStrategy": "integrations.lightning",
    "AffinityMixin": "integrations.trainer_strategy",
    "AffinityModelParallelStrategy": "integrations.lightning",
    "Device": "placement.device",
    "DistInfo": "integrations.script",
    "LaunchError": "errors",
    "Layout": "parallel.layout",
    "SideStream": "parallel.streams",
    "SlurmAutoEnv": "integrations.lightning",
    "all_gather": "parallel.collectives",
    "barrier": "parallel.collectives",
    "broadcast": "parallel.collectives",
    "check_consistency": "integrations.script_checks",
    "configure_logging": "logs",
    "end_step": "integrations.steps",
    "gather": "parallel.collectives",
    "get_rank": "parallel.world",
    "get_world_size": "parallel.world",
    "init": "integrations.torch",
    "is_distributed": "parallel.world",
    "is_main": "parallel.world",
    "main_only": "parallel.world",
    "set_seed": "parallel.seeding",
    "shutdown": "integrations.torch",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Pickles from 0.1.0, as in a checkpoint's hyper_parameters, look for public classes in these modules.
_OLD_MODULES = ("adapters", "adapters.lightning", "adapters.script", "gpu.streams")
_sys.modules.update({f"{__name__}.{name}": _sys.modules[__name__] for name in _OLD_MODULES})
_registry.register_strategies()
