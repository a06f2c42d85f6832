"""Our classes for the ``lightning`` package's Trainer. Its plugins serve Fabric too."""

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_distinit import registry
from lightning_distinit.integrations.checkpoint_io import AtomicWriteMixin
from lightning_distinit.integrations.environment import EnvironmentMixin
from lightning_distinit.integrations.progress_lines import ProgressLinesMixin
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


class _ProgressLines(ProgressLinesMixin, TQDMProgressBar):
    """Lightning's own bar, for output that is no terminal."""


registry.register_strategies()
