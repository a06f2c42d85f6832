"""Runs inside the guest: each scenario in a process of its own, then one JSON object of what was seen.

It only observes, through the kernel's own files. The tests judge.
"""

import contextlib
import ctypes
import io
import json
import mmap
import os
import sys
import threading
import traceback
from pathlib import Path

from lightning_distinit.cli import main
from lightning_distinit.placement import memory
from lightning_distinit.placement.binding import ProcessBinding
from lightning_distinit.placement.planner import RankResources

GPUS = ["0000:21:00.0", "0000:41:00.0", "0000:61:00.0", "0000:81:00.0"]
CGROUPS = Path("/sys/fs/cgroup")


def in_child(function, *arguments, **options):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            result = function(*arguments, **options)
        except Exception:
            result = {"error": traceback.format_exc()}
        with os.fdopen(writing, "w") as pipe:
            json.dump(result, pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    _, status = os.waitpid(child, 0)
    return json.loads(text) if text else {"error": f"ended with wait status {status}"}


def join_cgroup(limits, inside=""):
    group = CGROUPS / str(os.getpid())
    (group / inside).mkdir(parents=True)
    for name, value in limits.items():
        (group / name).write_text(value)
    (group / inside / "cgroup.procs").write_text(str(os.getpid()))


def thread_masks():
    lines = (line for task in Path("/proc/self/task").iterdir() for line in (task / "status").open())
    return [line.split()[1] for line in lines if line.startswith("Cpus_allowed_list")]


def fresh_pages(mebibytes=2):
    """The policy of a newly written mapping, and how many of its pages are on each node."""
    # Executable only so that the kernel can't merge it with a neighbouring mapping.
    protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with mmap.mmap(-1, mebibytes << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE, protection) as mapping:
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        lines = Path("/proc/self/numa_maps").read_text().splitlines()
        line = next(line for line in lines if int(line.split()[0], 16) == address)
    policy, _, rest = line.partition(" ")[2].partition(" anon=")
    counts = (field[1:].split("=") for field in rest.split() if field.startswith("N"))
    return {"policy": policy, "pages": {node: int(count) for node, count in counts}}


def rank(gpus, index, affinity="exclusive", cgroup=None, inside="", mebibytes=2, run_on=None, before=None):
    if cgroup:
        join_cgroup(cgroup, inside)
    if before:
        before()
    for _ in range(3):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    binding = ProcessBinding()
    ranks = [
        RankResources(at, None if gpu is None else GPUS[gpu], binding.allowed_cpus())
        for at, gpu in enumerate(gpus)
    ]
    placed = binding.bind(affinity, ranks, index, launcher="slurm")
    with binding.widened() as threads:
        widened = {"masks": thread_masks(), "threads": threads, **fresh_pages()}
    seen = {
        "widened": widened,
        "policy after that": fresh_pages()["policy"],
        "cpus": sorted(placed.cpus),
        "numa": placed.numa,
        "threads": placed.threads,
        "notices": placed.notices,
        "masks": thread_masks(),
        "workers": sorted(binding.worker_cpus()),
        "repeats": binding.bind(affinity, ranks, index, launcher="slurm") == placed,
    }
    if run_on:
        os.sched_setaffinity(0, run_on)
    seen |= fresh_pages(mebibytes)
    os.sched_setaffinity(0, placed.cpus)
    binding.release()
    return seen | {"released": {"masks": thread_masks(), **fresh_pages()}}


def job(gpus, **options):
    return [in_child(rank, gpus, index, **options) for index in range(len(gpus))]


def interleave():
    """As `numactl --interleave=0,3` does."""
    assert ctypes.CDLL(None).syscall(238, 3, ctypes.byref(ctypes.c_ulong(0b1001)), ctypes.c_ulong(64)) == 0


def old_kernel():
    """Before Linux 5.15, the mode that prefers several nodes is as unknown as this one."""
    memory._PREFERRED_MANY = 99


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*arguments, "--json"])
    return json.loads(output.getvalue())


def plan_in_cpuset():
    join_cgroup({"cpuset.cpus": "4-11"})
    return command("plan", "--ranks", "2")


def without_cpus_6_and_7():
    for cpu in 6, 7:
        Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text("0")
    return job([0, 1])


if __name__ == "__main__":
    (CGROUPS / "cgroup.subtree_control").write_text("+cpuset +cpu")
    results = {
        "topology": in_child(command, "topology"),
        "plan in a cpuset": in_child(plan_in_cpuset),
        "all GPUs": job([0, 1, 2, 3]),
        "from each of its nodes": [in_child(rank, [0, 1, 2, 3], 0, run_on={cpu}) for cpu in (0, 4)],
        "old kernel": [in_child(rank, [0, 1, 2, 3], 0, run_on={cpu}, before=old_kernel) for cpu in (0, 4)],
        "two jobs": [in_child(rank, [0], 0), in_child(rank, [1], 0)],
        "CPU ranks": job([None, None]),
        "node": job([0, 1], affinity="node"),
        "one socket": job([0, 1, 2, 3], cgroup={"cpuset.cpus": "0-7"}),
        "other memory": in_child(rank, [3], 0, cgroup={"cpuset.cpus": "8-11", "cpuset.mems": "3"}),
        "quota": in_child(rank, [None, None], 0, cgroup={"cpu.max": "450000 100000"}, inside="task"),
        "more than a node holds": in_child(rank, [0, 1, 2, 3], 2, mebibytes=600),
        "user's policy": in_child(rank, [0], 0, before=interleave),
        "offline CPUs": in_child(without_cpus_6_and_7),
    }
    json.dump(results, sys.stdout)
