"""Starts a ``Scenario`` or another script under one of several launchers, and watches all its processes."""

import json
import os
import sys
import time
from contextlib import suppress

import psutil

from tests.support.forked import slurm_ranks
from tests.support.processes import carrying
from tests.support.scripts import python
from tests.support.zygote import without_python


def scenario_command(**plan):
    from tests.ending.scenario import Scenario, run  # Here, so that only a test that trains loads Lightning.

    return python(run, Scenario(**plan))


def nccl_on_one_gpu(rank):
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    return {"CUDA_VISIBLE_DEVICES": gpu, "NCCL_HOSTID": f"host{rank}", **loopback}


class Job:
    def __init__(self, zygote, folder, ranks=2, launcher="srun", env=None, torchrun=(), command=None, **plan):
        """``plan`` has the fields of a ``Scenario``, unless a ``command`` takes its place.

        ``launcher`` may be each rank's variables, and ``ranks`` the number on each node. All ranks share
        one output.
        """
        self._zygote, self.folder = zygote, folder
        for stale in (*folder.glob("mark.*"), folder / "output"):
            stale.unlink(missing_ok=True)
        environments, prefix = [{}], []
        if isinstance(launcher, list):
            environments = launcher
        elif launcher == "srun":  # It kills nobody.
            environments = slurm_ranks(*ranks) if isinstance(ranks, tuple) else slurm_ranks(ranks)
        elif launcher == "nccl":  # NCCL takes ranks with different host ids for different hosts.
            environments = [one | nccl_on_one_gpu(rank) for rank, one in enumerate(slurm_ranks(*[1] * ranks))]
            environments = [one | {"SLURM_NTASKS": ranks, "SLURM_NTASKS_PER_NODE": 1} for one in environments]
            plan["trainer"] = {
                "accelerator": "cuda",
                "devices": 1,
                "num_nodes": ranks,
                **plan.get("trainer", {}),
            }
        elif launcher == "torchrun":
            prefix = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", *torchrun]
        else:
            plan["trainer"] = {"devices": ranks, **plan.get("trainer", {})}
            plan["strategy"] = {"start_method": launcher, **plan.get("strategy", {})}
        command = [*prefix, *without_python(command or scenario_command(**plan))]
        self.pids = [
            zygote.start(command, one | (env or {}), folder / "output", folder) for one in environments
        ]

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def processes(self):
        return [process for process in carrying(self._zygote.tag) if process.pid != self._zygote.pid]

    def wait_for(self, *marks, timeout=90):
        """Returns the process id that left each mark."""
        paths = [self.folder / f"mark.{mark}" for mark in marks]
        self._wait(lambda: all(path.exists() for path in paths), timeout, f"no sign of {marks}")
        return [int(path.read_text()) for path in paths]

    def wait_for_history(self):
        """Until every rank is training."""
        self._wait(lambda: (self.folder / "history.1").exists(), 90, "no step was taken")

    def wait_for_output(self, text):
        self._wait(lambda: text in self.output, 60, f"{text!r} was not printed")

    def wait_for_exit(self, rank):
        self._wait(lambda: self.pids[rank] in self._zygote.statuses, 60, f"rank {rank} is still running")

    def wait_until(self, is_done, complaint):
        self._wait(is_done, 60, complaint)

    def pause(self, seconds):
        time.sleep(seconds)

    def has(self, mark):
        return (self.folder / f"mark.{mark}").exists()

    def signal(self, number, pids=None):
        """By default to every process, loader workers and helpers included."""
        for pid in [process.pid for process in self.processes()] if pids is None else pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def finish(self, timeout=55):
        """The statuses, once every process has gone. Ranks that idle do so for far longer than this waits."""
        statuses = self._zygote.statuses
        self._wait(lambda: all(pid in statuses for pid in self.pids), timeout, "still running")
        self._wait(lambda: not self.processes(), 20, "processes are left")
        return [statuses[pid] for pid in self.pids]

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def _wait(self, is_done, timeout, complaint):
        deadline = time.monotonic() + timeout
        while not is_done():
            if time.monotonic() > deadline:
                print(self.output, self.processes(), file=sys.stderr)
                raise AssertionError(complaint)
            time.sleep(0.02)


def take_history(folder):
    """What each rank has trained on, validated and ended with, since this was last called."""
    paths = sorted(folder.glob("history.*"))
    history = [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]
    for path in paths:
        path.unlink()
    return history
