"""Reads Hydra, the ``mpiexec`` of MPICH and of the MPIs derived from it."""

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "hydra"
PROGRAMS = ("hydra_pmi_proxy",)
# Not PMI_RANK alone: srun --mpi=pmi2 and Flux set that too.
SIGNATURE = ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def is_present(variables: Variables) -> bool:
    return variables.has("MPI_LOCALRANKID")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return SIGNATURE


def read(variables: Variables, process: Process) -> Launch:
    if variables.has("PMI_ID") and not variables.has("PMI_SIZE"):
        raise variables.error("PMI_ID", "comes without the number of ranks", "Run mpiexec without -pmi-port.")
    rank, world_size = variables.required("PMI_RANK"), variables.required("PMI_SIZE", low=1)
    variables.check_below("PMI_RANK", "PMI_SIZE")
    variables.check_below("MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    variables.check_below("MPI_LOCALNRANKS", "PMI_SIZE", or_equal=True)
    local_world_size = variables.number("MPI_LOCALNRANKS", low=1)
    proxies = [ancestor.pid for ancestor in process.ancestors if ancestor.name in PROGRAMS]
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number("MPI_LOCALRANKID"),
        local_world_size=local_world_size,
        # Across nodes, only Hydra itself can name the job.
        job=f"hydra {proxies[0]}" if proxies and local_world_size == world_size else "",
        reason="MPICH's Hydra started this process.",
    )
