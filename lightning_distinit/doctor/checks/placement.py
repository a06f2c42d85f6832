"""Checks that each rank has its own GPU, enough cores next to it, and high enough resource limits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from lightning_distinit.doctor import wording
from lightning_distinit.doctor.records import Finding, Record
from lightning_distinit.doctor.wording import grouped, hosts, machines, numbers, sentence, who
from lightning_distinit.ranges import format_ranges, parse_ranges

_MIB = 1 << 20
_LEAST_SHM, _SHM_PER_RANK = 200 * _MIB, 100 * _MIB
_LEAST_LOCKED = 1024 * _MIB
_LEAST_FILES, _SPARE_FILES = 1024, 256
_LEAST_LOADER_CORES = 2
_MORE_CORES = {
    "slurm": "Ask for more with --cpus-per-task, on srun as well as on sbatch, and leave out --overcommit and"
    " any --cpu-bind list.",
    "openmpi": "Start mpirun with --bind-to none, and with no more ranks on a node than it has cores.",
    "hydra": "Start mpiexec with -bind-to none, and with no more ranks on a node than it has cores.",
}
#: Start-up notices, by their first words, that are left out when the finding beside them is reported.
_FINDING_FOR_NOTICE = {
    "No allowed CPU is local": "far-cpus",
    "Open MPI bound ranks to one core": "few-cores",
    "Slurm gave ranks one core": "few-cores",
    "Several ranks share one GPU": "shared-gpu",
}
_MOST_NOTICES = 6


def check(records: Sequence[Record]) -> Iterator[Finding]:
    nodes = machines(records)
    findings = [*_gpus(records), *_cores(records, nodes), *_limits(records, nodes)]
    yield from findings
    yield from _notices(records, {finding.id for finding in findings})


def sharing_gpus(records: Sequence[Record]) -> list[Record]:
    users = grouped(records, lambda record: (record.host, record.boot, record.gpu))
    return [record for (_, _, gpu), group in users.items() if gpu and len(group) > 1 for record in group]


def sharing_cores(node: Sequence[Record]) -> tuple[list[Record], set[int]]:
    """The ranks of one machine that share physical cores, and those cores."""
    users = Counter(core for record in node for core in _cpus(record.cores))
    cores = {core for core, number in users.items() if number > 1}
    return [record for record in node if cores & _cpus(record.cores)], cores


@cache
def _cpus(text: str) -> frozenset[int]:
    return parse_ranges(text, "CPUs")


def _gpus(records: Sequence[Record]) -> Iterator[Finding]:
    if unusable := [record for record in records if record.unusable_gpus]:
        one = unusable[0]
        yield Finding(
            "no-gpu",
            "warning",
            numbers(unusable),
            f"The driver shows {wording.count(one.unusable_gpus, 'GPU')} to {who(unusable)}, but torch finds"
            " none.",
            "Training would run on the CPU.",
            f"Install a torch whose CUDA suits driver {one.versions.get('driver', '')}, and check"
            " CUDA_VISIBLE_DEVICES.",
        )
    if shared := sharing_gpus(records):
        yield Finding(
            "shared-gpu",
            "warning",
            numbers(shared),
            f"{sentence(who(shared))} share GPUs, such as {shared[0].gpu_pci or shared[0].device}.",
            "They take turns at it, and divide its memory.",
            "Start one rank per GPU (--ntasks-per-node=N --gpus-per-node=N), and check CUDA_VISIBLE_DEVICES.",
        )
    if far := [r for r in records if r.cpus and r.gpu_cpus and _cpus(r.cpus).isdisjoint(_cpus(r.gpu_cpus))]:
        one = far[0]
        yield Finding(
            "far-cpus",
            "warning",
            numbers(far),
            f"No CPU of {who(far)} is next to its GPU: rank {one.rank} runs on CPUs {one.cpus}, but GPU"
            f" {one.gpu_pci} is next to {one.gpu_cpus}.",
            "Every batch crosses between NUMA nodes on its way to the GPU.",
            "Under Slurm, add --gres-flags=enforce-binding with --cpus-per-gpu, or --exclusive; if srun binds"
            " each task, add --cpu-bind=none. Start mpirun with --bind-to none.",
        )


def _cores(records: Sequence[Record], nodes: list[list[Record]]) -> Iterator[Finding]:
    fix = _MORE_CORES.get(
        records[0].launcher, "Start fewer ranks, or allow them more CPUs (taskset, docker --cpuset-cpus)."
    )
    sharing, example = list[Record](), ""
    starved: list[tuple[float, Record]] = []
    for node in nodes:
        sharers, shared_cores = sharing_cores(node)
        if sharers:
            sharing += sharers
            example = example or f"on {node[0].host}, those of CPUs {format_ranges(shared_cores)}"
        for record in node:
            if record.gpu and record.loader_cores:
                cores = min(record.loader_cores, (record.cpu_quota or float("inf")) / len(node))
                starved += [(cores, record)] if cores < _LEAST_LOADER_CORES else []
    if sharing:
        seen = f"{sentence(who(sharing))} share physical cores: {example}."
        why = "They take turns, and every step of the job waits for the last of them."
        yield Finding("shared-cores", "warning", numbers(sharing), seen, why, fix)
    if starved:
        cores, one = min(starved, key=lambda pair: pair[0])
        is_quota = cores != one.loader_cores
        group = [record for _, record in starved]
        yield Finding(
            "few-cores",
            "warning",
            numbers(group),
            f"Loader workers would have to share {wording.figure(cores)} core{'s' * (cores != 1)} with the"
            f" training process, for {who(group)}.",
            "The GPU would wait for its data.",
            "Raise the CPU quota (docker --cpus, or the pod's CPU limit)." if is_quota else fix,
        )


def _limits(records: Sequence[Record], nodes: list[list[Record]]) -> Iterator[Finding]:
    low_shm = [
        record
        for node in nodes
        for record in node
        if record.shm_free_bytes is not None
        and record.shm_free_bytes < max(_LEAST_SHM, _SHM_PER_RANK * len(node))
    ]
    if low_shm:
        least = min(record.shm_free_bytes or 0 for record in low_shm)
        yield Finding(
            "small-shm",
            "warning",
            numbers(low_shm),
            f"/dev/shm has only {wording.size(least)} free on {hosts(low_shm)}.",
            "Loader workers pass batches through it, and NCCL keeps buffers there. When it is full, they die"
            " with a bus error.",
            "Start the container with --shm-size=8g or --ipc=host; in Kubernetes, mount an emptyDir with"
            " medium: Memory there. Otherwise delete what old jobs have left in it.",
        )

    # Only InfiniBand counts against this limit. CUDA's pinned memory doesn't.
    limited = [
        r for r in records if r.locked_memory_bytes is not None and r.locked_memory_bytes < _LEAST_LOCKED
    ]
    if len(nodes) > 1 and (locked := [r for r in limited if r.infiniband and r.backend == "nccl"]):
        least = min(record.locked_memory_bytes or 0 for record in locked)
        yield Finding(
            "low-memlock",
            "warning",
            numbers(locked),
            f"Locked memory is limited to {wording.size(least)} on {hosts(locked)}.",
            "NCCL must lock its InfiniBand buffers, and fails in ibv_reg_mr when it can't.",
            "Run ulimit -l unlimited in the job, and add --propagate=NONE to srun or --ulimit memlock=-1 to"
            " docker.",
        )

    if short := [r for r in records if r.open_files is not None and r.open_files < _files_wanted(r)]:
        one = min(short, key=lambda record: (record.open_files or 0) - _sockets(record))
        yield Finding(
            "few-files",
            "error" if (one.open_files or 0) <= _sockets(one) else "warning",
            numbers(short),
            f"Open files are limited to {one.open_files} for {who(short)}.",
            f"Rank {one.rank} needs about {_sockets(one)} for the other ranks, and one for each tensor that a"
            " loader worker hands over. Beyond the limit, it fails with 'Too many open files'.",
            f"Run ulimit -n {max(4096, 2 * _files_wanted(one))} before the job (docker: --ulimit nofile).",
        )


def _sockets(record: Record) -> int:
    """How many sockets a rank needs. Rank 0 serves the store, and gloo connects every pair of ranks."""
    return record.world_size * ((record.rank == 0) + (record.backend == "gloo"))


def _files_wanted(record: Record) -> int:
    return max(_LEAST_FILES, _sockets(record) + _SPARE_FILES)


def _notices(records: Sequence[Record], found: set[str]) -> Iterator[Finding]:
    covered = tuple(start for start, name in _FINDING_FOR_NOTICE.items() if name in found)
    notices = dict.fromkeys(
        text for record in records for text in record.notices if not text.startswith(covered)
    )
    for text in list(notices)[:_MOST_NOTICES]:
        group = [record for record in records if text in record.notices]
        seen, _, fix = text.partition(". ")
        yield Finding(
            "start-up",
            "warning",
            numbers(group),
            seen.removesuffix(".") + ("." if len(group) == len(records) else f" ({who(group)})."),
            "A job would print this warning too, and run with less than it could have.",
            fix or "Change the launch as that says.",
        )
