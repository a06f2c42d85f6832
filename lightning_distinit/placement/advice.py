"""Warnings about allocations that no plan can make fast.

The text doesn't depend on which rank asks, so all ranks of a machine give the same warning.
"""

from collections.abc import Sequence

from lightning_distinit.placement.machine import Machine
from lightning_distinit.placement.planner import CpuBinding, RankResources

UNKNOWN_GPUS = (
    "Neither sysfs nor NVML says which CPUs are next to this job's GPUs, so the allowed cores were "
    "divided without regard to them. To choose the CPUs yourself, pass a list as affinity."
)
_NEAR_CORES = (
    "Under Slurm, ask for cores next to the GPUs with --gres-flags=enforce-binding and --cpus-per-gpu, or "
    "for the whole node with --exclusive; if srun binds each task, add --gpu-bind=closest or --cpu-bind=none."
)
_UNBIND_MPI = "Start mpirun with --bind-to none."
#: A rank with this many times fewer cores than the average holds the others back.
_IMBALANCE = 4


def advise(
    machine: Machine, ranks: Sequence[RankResources], bindings: Sequence[CpuBinding], launcher: str
) -> list[str]:
    """Return a notice for only the first cause that applies, since its fix usually cures the others too."""
    allowed = [machine.cores_of(cpus) for cpus in {rank.allowed for rank in ranks}]
    on_gpus = any(rank.gpu is not None for rank in ranks)
    one_core = len(machine.cores) > 1 and any(len(cores) == 1 for cores in allowed)
    fix = _UNBIND_MPI if launcher == "openmpi" else _NEAR_CORES

    if one_core and launcher == "openmpi":
        return [f"Open MPI bound ranks to one core each, which their loader workers must share. {fix}"]
    if any(rank.gpu is not None and machine.gpu(rank.gpu) is None for rank in ranks):
        return [UNKNOWN_GPUS]
    far = {
        gpu.pci
        for rank in ranks
        if (gpu := machine.gpu(rank.gpu)) and rank.allowed.isdisjoint(machine.local_cpus(gpu))
    }
    if far:
        return [f"No allowed CPU is local to GPU {', '.join(sorted(far))}, so copies will be slower. {fix}"]
    if one_core and on_gpus and launcher == "slurm":
        return [
            "Slurm gave ranks one core each, which their loader workers must share. Ask for more with "
            "--cpus-per-task, on srun as well as on sbatch."
        ]
    total = len(set().union(*allowed))
    fewest = min(len(machine.cores_of(binding.cpus)) for binding in bindings)
    if on_gpus and machine.is_dedicated_cpuset(total) and fewest * _IMBALANCE * len(ranks) <= total:
        return [f"The allowed cores lie unevenly around the GPUs: one rank gets {fewest} of {total}. {fix}"]
    return []
