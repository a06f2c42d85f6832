"""The strategies and the plugin for ``lightning.fabric``."""

from lightning.fabric.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_distinit.integrations.lightning import SlurmAutoEnv
from lightning_distinit.integrations.strategy import FabricAffinityMixin as AffinityMixin

__all__ = [
    "AffinityDDPStrategy",
    "AffinityFSDPStrategy",
    "AffinityMixin",
    "AffinityModelParallelStrategy",
    "SlurmAutoEnv",
]


class AffinityDDPStrategy(AffinityMixin, DDPStrategy):
    """Fabric's ``DDPStrategy``, with the arguments of ``lightning_distinit.AffinityDDPStrategy``."""


class AffinityFSDPStrategy(AffinityMixin, FSDPStrategy):
    """Fabric's ``FSDPStrategy``, with the arguments of ``lightning_distinit.AffinityDDPStrategy``."""


class AffinityModelParallelStrategy(AffinityMixin, ModelParallelStrategy):
    """Fabric's ``ModelParallelStrategy``, with the arguments of ``AffinityDDPStrategy``."""
