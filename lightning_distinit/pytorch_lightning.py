"""The strategies and the plugin for the ``pytorch_lightning`` package."""

from lightning_fabric.plugins import TorchCheckpointIO
from lightning_fabric.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_distinit import registry
from lightning_distinit.integrations.checkpoint_io import AtomicWriteMixin
from lightning_distinit.integrations.environment import EnvironmentMixin
from lightning_distinit.integrations.trainer_strategy import AffinityMixin

__all__ = [
    "AffinityDDPStrategy",
    "AffinityFSDPStrategy",
    "AffinityMixin",
    "AffinityModelParallelStrategy",
    "SlurmAutoEnv",
]


class SlurmAutoEnv(EnvironmentMixin, SLURMEnvironment):
    """As ``lightning_distinit.SlurmAutoEnv``."""


class AffinityDDPStrategy(AffinityMixin, DDPStrategy):
    """As ``lightning_distinit.AffinityDDPStrategy``."""


class AffinityFSDPStrategy(AffinityMixin, FSDPStrategy):
    """As ``lightning_distinit.AffinityFSDPStrategy``."""


class AffinityModelParallelStrategy(AffinityMixin, ModelParallelStrategy):
    """As ``lightning_distinit.AffinityModelParallelStrategy``."""


class _AtomicCheckpointIO(AtomicWriteMixin, TorchCheckpointIO):
    """Lightning's own writer, made atomic."""


registry.register_strategies()
