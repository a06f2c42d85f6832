"""Our classes for the ``lightning`` package's Trainer. Its plugins serve Fabric too."""

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_distinit import registry
from lightning_distinit.integrations.checkpoint_io import AtomicWriteMixin
from lightning_distinit.integrations.environment import EnvironmentMixin
from lightning_distinit.integrations.trainer_strategy import AffinityMixin


class SlurmAutoEnv(EnvironmentMixin, SLURMEnvironment):
    """Tells Lightning this process's place in the job, whatever launched it.

    Args:
        auto_requeue: Whether a Slurm job saves a checkpoint and requeues itself on ``requeue_signal``.
        requeue_signal: The signal that Slurm sends ahead of the time limit, by name or number.
            SIGUSR1 by default.
    """


class AffinityDDPStrategy(AffinityMixin, DDPStrategy):
    """``DDPStrategy`` that follows the launch, places each rank, and ends a failing job in seconds."""


class AffinityFSDPStrategy(AffinityMixin, FSDPStrategy):
    """``FSDPStrategy``, with the behaviour and the arguments of ``AffinityDDPStrategy``."""


class AffinityModelParallelStrategy(AffinityMixin, ModelParallelStrategy):
    """``ModelParallelStrategy``, with the behaviour and the arguments of ``AffinityDDPStrategy``."""


class _AtomicCheckpointIO(AtomicWriteMixin, TorchCheckpointIO):
    """Lightning's own writer, made atomic."""


registry.register_strategies()
