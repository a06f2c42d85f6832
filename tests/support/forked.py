"""Runs a test's function as several ranks, each a real process, without importing Lightning every time."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import clean_environment, free_port

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    value: object
    error: str | None
    """The exception's type and text."""
    output: str


def bare_ranks(world_size, **shared):
    """The variables of ranks that were started by hand on one node."""
    common = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1"}
    common |= {"MASTER_PORT": free_port(), **shared}
    return [{"RANK": rank, "LOCAL_RANK": rank, **common} for rank in range(world_size)]


def slurm_ranks(*tasks_per_node, **shared):
    """The variables of a step whose nodes are all this machine."""
    places = [(node, local) for node, tasks in enumerate(tasks_per_node) for local in range(tasks)]
    common = {
        "SLURM_JOB_ID": free_port(),
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": len(places),
        "SLURM_STEP_NUM_NODES": len(tasks_per_node),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, tasks_per_node)),
        "SLURM_STEP_NODELIST": ",".join(["127.0.0.1"] * len(tasks_per_node)),
        **shared,
    }
    return [
        {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local, **common}
        for rank, (node, local) in enumerate(places)
    ]


def attempt(function, environments, *args, timeout=90):
    """Call ``function(*args)`` in one process per environment, in one empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_main, args=(function, args, clean_environment(**env), folder, number))
            for number, env in enumerate(environments)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()
        outputs = [Path(folder, f"{number}.log").read_text() for number in range(len(processes))]
        assert [process.exitcode for process in processes] == [0] * len(processes), "\n".join(outputs)
        results = [pickle.loads(Path(folder, f"{n}.result").read_bytes()) for n in range(len(processes))]
        return [Outcome(*result, output) for result, output in zip(results, outputs, strict=True)]


def succeed(function, environments, *args):
    outcomes = attempt(function, environments, *args)
    assert not any(outcome.error for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    return outcomes


def values(function, environments, *args):
    return [outcome.value for outcome in succeed(function, environments, *args)]


def _main(function, args, environment, folder, number):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with Path(f"{number}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        result = (function(*args), None)
    except Exception as error:
        traceback.print_exc()
        result = (None, f"{type(error).__name__}: {error}")
    Path(folder, f"{number}.result").write_bytes(pickle.dumps(result))
