"""Reads this process's ancestors and Slurm task from ``/proc``. No other part of detection reads files."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_PROC = Path("/proc")
_HOSTFILE_HEAD = 65_536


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
class Process:
    """What detection needs to know about a process, apart from its environment."""

    pid: int = 0
    host: str = ""
    ancestors: tuple[Ancestor, ...] = ()
    """From the parent upwards."""
    task: Task | None = None
    hostfile: str | None = None
    """The start of the file that ``SLURM_HOSTFILE`` names, if it can be read."""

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
        hostfile=_read_hostfile(environ.get("SLURM_HOSTFILE", "")),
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
    pairs = (entry.partition("=") for entry in read_proc(pid, "environ").split("\0"))
    return Task(
        pid=pid,
        name=name,
        parent_title=read_proc(parent, "cmdline").replace("\0", " ").strip(),
        command=tuple(read_proc(pid, "cmdline").split("\0")[:-1]),
        reads_terminal=reads_terminal,
        has_identical_sibling=reads_terminal and _has_identical_sibling(pid, parent),
        environ={key: value for key, _, value in pairs if key},
    )


def _has_identical_sibling(pid: int, parent: int) -> bool:
    command = read_proc(pid, "cmdline")
    others = (path.name for path in _PROC.iterdir() if path.name.isdigit() and int(path.name) != pid)
    return any(_name_and_parent(p)[1] == parent and read_proc(p, "cmdline") == command for p in others)


def _read_hostfile(name: str) -> str | None:
    with suppress(OSError, ValueError):
        if name and Path(name).is_file():  # Opening a pipe could block.
            with Path(name).open(encoding="utf-8-sig", errors="replace") as file:
                return file.read(_HOSTFILE_HEAD)
    return None
