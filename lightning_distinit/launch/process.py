"""Reads this process's ancestors and Slurm task from ``/proc``. No other part of detection reads files."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_PROC = Path("/proc")
_HOSTFILE_HEAD = 65_536
_LARGEST_FILE = 16 * 2**20
# The program that is the parent of a launcher's ranks: the launcher, and its variable for their number.
_PARENTS_OF_RANKS = {
    "slurmstepd": ("srun", "SLURM_STEP_NUM_TASKS"),
    "hydra_pmi_proxy": ("mpiexec", "PMI_SIZE"),
    "flux-shell": ("Flux", "FLUX_JOB_SIZE"),
    **dict.fromkeys(
        ("mpirun", "mpirun.openmpi", "mpiexec", "orterun", "orted", "prterun", "prted"),
        ("mpirun", "OMPI_COMM_WORLD_SIZE"),
    ),
}


@dataclass(frozen=True)
class Ancestor:
    """A process above this one in the process tree."""

    pid: int
    name: str


@dataclass(frozen=True)
class Task:
    """The process that ``SLURM_TASK_PID`` names, when that is this process or an ancestor."""

    pid: int
    name: str = ""
    parent_title: str = ""
    """The command line of its ``slurmstepd``, which names the step."""
    command: tuple[str, ...] = ()
    reads_terminal: bool = False
    has_identical_sibling: bool = False
    """Whether another task of its step runs the same command on this node. Read only at a terminal."""
    environ: Mapping[str, str] = field(default_factory=dict)
    """The variables that it was started with."""


@dataclass(frozen=True)
class HiddenLaunch:
    """A launcher in the process tree that started several copies, but whose variables were removed."""

    launcher: str
    copies: int


@dataclass(frozen=True)
class Process:
    """What detection needs to know about a process, apart from its environment."""

    pid: int = 0
    host: str = ""
    ancestors: tuple[Ancestor, ...] = ()
    """From the parent upwards."""
    task: Task | None = None
    hostfile: str | None = None
    """The start of the file that ``SLURM_HOSTFILE`` names, if it can be read."""
    rankfile: str | None = None
    """The text of the file that ``LSB_DJOB_RANKFILE`` names. Read only under jsrun."""
    apinfo: bytes | None = None
    """The content of the file that ``PALS_APINFO`` names, if it can be read."""
    hidden_launch: HiddenLaunch | None = None

    @property
    def identity(self) -> str:
        return f"{self.pid}@{self.host}"


def own_identity() -> str:
    return Process(os.getpid(), socket.gethostname()).identity


def inspect_process(environ: Mapping[str, str]) -> Process:
    pid, ancestors = os.getpid(), tuple(read_ancestors())
    lineage = [pid, *(ancestor.pid for ancestor in ancestors)]
    # Process 1 is everybody's ancestor and nobody's task.
    tasks = [p for p in lineage if p > 1 and str(p) == environ.get("SLURM_TASK_PID")]
    return Process(
        pid=pid,
        host=socket.gethostname(),
        ancestors=ancestors,
        task=_read_task(tasks[0]) if tasks else None,
        hostfile=_read_text(environ.get("SLURM_HOSTFILE", ""), _HOSTFILE_HEAD),
        rankfile=_read_text(environ.get("LSB_DJOB_RANKFILE", ""))
        if "JSM_NAMESPACE_SIZE" in environ
        else None,
        apinfo=_read_bytes(environ.get("PALS_APINFO", "")),
        hidden_launch=_find_hidden_launch(environ, pid, ancestors),
    )


def read_ancestors() -> Iterator[Ancestor]:
    pid, seen = os.getppid(), set()
    while pid > 0 and pid not in seen:
        seen.add(pid)
        name, parent = _name_and_parent(pid)
        yield Ancestor(pid, name)
        pid = parent


def read_proc(pid: int | str, name: str) -> str:
    """A process's file in ``/proc``; empty if the process is gone or hidden, or this isn't Linux."""
    try:
        return os.fsdecode((_PROC / str(pid) / name).read_bytes())
    except OSError:
        return ""


def _name_and_parent(pid: int | str) -> tuple[str, int]:
    head, _, tail = read_proc(pid, "stat").rpartition(") ")
    return (head.partition("(")[2], int(tail.split()[1])) if head else ("", 0)


def _read_task(pid: int) -> Task:
    name, parent = _name_and_parent(pid)
    reads_terminal = False
    with suppress(OSError):
        reads_terminal = str((_PROC / f"{pid}/fd/0").readlink()).startswith(("/dev/pts/", "/dev/tty"))
    return Task(
        pid=pid,
        name=name,
        parent_title=read_proc(parent, "cmdline").replace("\0", " ").strip(),
        command=tuple(read_proc(pid, "cmdline").split("\0")[:-1]),
        reads_terminal=reads_terminal,
        has_identical_sibling=reads_terminal and _count_copies(pid, parent) > 1,
        environ=_initial_environ(pid),
    )


def _initial_environ(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in read_proc(pid, "environ").split("\0"))
    return {key: value for key, _, value in pairs if key}


def _count_copies(pid: int, parent: int) -> int:
    """How many children of ``parent`` run the same command as ``pid``, including that process."""
    command = read_proc(pid, "cmdline")
    pids = (path.name for path in _PROC.iterdir() if path.name.isdigit())
    return sum(_name_and_parent(p)[1] == parent and read_proc(p, "cmdline") == command for p in pids)


def _find_hidden_launch(
    environ: Mapping[str, str], pid: int, ancestors: tuple[Ancestor, ...]
) -> HiddenLaunch | None:
    """Look at the task that the nearest launcher started: at its own variables, or else at its siblings."""
    task = pid
    for parent in ancestors:
        if parent.name in _PARENTS_OF_RANKS:
            break
        task = parent.pid
    else:
        return None
    launcher, size_variable = _PARENTS_OF_RANKS[parent.name]
    # Batch scripts and ssh sessions have a word in place of the step's number.
    is_no_step = launcher == "srun" and not re.search(r"\.[0-9]{1,9}[] ]", read_proc(parent.pid, "cmdline"))
    if size_variable in environ or is_no_step:
        return None
    initial = _initial_environ(task)
    # Under srun --pty the other tasks may have ended, so only those that still run count.
    size = "" if "SLURM_PTY_PORT" in initial else initial.get(size_variable, "")
    copies = int(size) if re.fullmatch(r"[0-9]{1,9}", size) else _count_copies(task, parent.pid)
    return HiddenLaunch(launcher, copies) if copies > 1 else None


def _read_text(name: str, limit: int = _LARGEST_FILE) -> str | None:
    data = _read_bytes(name, limit)
    return None if data is None else data.decode("utf-8-sig", errors="replace")


def _read_bytes(name: str, limit: int = _LARGEST_FILE) -> bytes | None:
    with suppress(OSError, ValueError):
        if name and Path(name).is_file():  # Opening a pipe could block.
            with Path(name).open("rb") as file:
                return file.read(limit)
    return None
