"""What to tell the user about an allocation that no plan can make good.

The words name no single rank's view, so all ranks of a machine give the same ones.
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
_LOPSIDED = 4


def advise(
    machine: Machine, seats: Sequence[RankResources], shares: Sequence[CpuBinding], launcher: str
) -> list[str]:
    """At most one notice: the first cause that applies, since its fix usually ends the others too."""
    allowed = [machine.cores_of(cpus) for cpus in {seat.allowed for seat in seats}]
    on_gpus = any(seat.gpu is not None for seat in seats)
    one_core = len(machine.cores) > 1 and any(len(cores) == 1 for cores in allowed)
    fix = _UNBIND_MPI if launcher == "openmpi" else _NEAR_CORES

    if one_core and launcher == "openmpi":
        return [f"Open MPI bound ranks to one core each, which their loader workers must share. {fix}"]
    if any(seat.gpu is not None and machine.gpu(seat.gpu) is None for seat in seats):
        return [UNKNOWN_GPUS]
    far = {
        gpu.pci
        for seat in seats
        if (gpu := machine.gpu(seat.gpu)) and seat.allowed.isdisjoint(machine.local_cpus(gpu))
    }
    if far:
        return [f"No allowed CPU is local to GPU {', '.join(sorted(far))}, so copies will be slower. {fix}"]
    if one_core and on_gpus and launcher == "slurm":
        return [
            "Slurm gave ranks one core each, which their loader workers must share. Ask for more with "
            "--cpus-per-task, on srun as well as on sbatch."
        ]
    total = len(set().union(*allowed))
    fewest = min(len(machine.cores_of(share.cpus)) for share in shares)
    if on_gpus and machine.is_fenced(total) and fewest * _LOPSIDED * len(seats) <= total:
        return [f"The allowed cores lie unevenly around the GPUs: one rank gets {fewest} of {total}. {fix}"]
    return []
