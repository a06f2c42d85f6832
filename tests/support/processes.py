"""Runs real commands with a time limit, and fails a test whose command leaves a process behind."""

import os
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TAG = "TEST_PROCESS_TAG"
FAKE_SLURM = ROOT / "tests/support/bin"
_PREFIXES = (
    "SLURM",
    "OMPI_",
    "PMI",
    "MPI_",
    "TORCHELASTIC_",
    "MASTER_",
    "DISTINIT_",
    "LOGURU_",
    "TORCH_NCCL_",
    "FLUX_JOB_",
    "FLUX_TASK_",
    "MV2_COMM_",
    "MVP_COMM_",
    "CROSS_",
    "PET_",
    "SM_",
    "SKYPILOT_",
    "AZUREML_",
)
_NAMES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "CLUSTER_SPEC",
)


@dataclass
class Finished:
    status: int
    output: str


def is_launch_variable(name):
    return name.startswith(_PREFIXES) or name in _NAMES or name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def path_with_fake_slurm():
    """Many tests make up a job id, which the real scontrol and squeue must never be given."""
    return os.pathsep.join([str(FAKE_SLURM), os.environ.get("PATH", os.defpath)])


def clean_environment(**extra):
    """This process's variables without any launcher's. Pass a PATH to do without the fake Slurm commands."""
    environment = {name: value for name, value in os.environ.items() if not is_launch_variable(name)}
    folders = [str(ROOT), str(ROOT / "tests/support/site"), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    environment["PATH"] = path_with_fake_slurm()
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process would compile the package again.
    return environment | {name: str(value) for name, value in extra.items()}


def free_port():
    """A closed connection holds it for a minute, in which the kernel gives it to no other test's job."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def run(command, env=None, **options):
    return run_together([(command, env or {})], **options)[0]


def run_together(commands, *, timeout=180, cwd=None, stdin=subprocess.DEVNULL, zygote=None):
    """Start each (command, extra variables) at once, as a launcher that kills nobody would.

    With a ``zygote``, the commands must be Python's. They start with Lightning imported, and have no input.
    """
    with tagged() as tag, tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(number)) for number in range(len(commands))]
        start = zygote.popen if zygote else partial(_popen, stdin=stdin)
        processes = [
            start(command, env | tag, log, cwd or folder)
            for (command, env), log in zip(commands, logs, strict=True)
        ]
        deadline = time.monotonic() + timeout
        try:
            statuses = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        except subprocess.TimeoutExpired:
            for process in processes:
                process.kill()
                process.wait()
            outputs = "\n".join(log.read_text(errors="replace") for log in logs)
            raise AssertionError(f"still running after {timeout} s:\n{outputs}") from None
        _wait_for_stragglers(tag)  # They may still be writing.
        return [Finished(s, log.read_text(errors="replace")) for s, log in zip(statuses, logs, strict=True)]


def _popen(command, env, log, cwd, stdin):
    with log.open("w") as output:
        return subprocess.Popen(
            list(map(str, command)),
            env=clean_environment(**env),
            cwd=cwd,
            stdin=stdin,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


@contextmanager
def tagged():
    """A variable to start processes with. Any that carry it at the end are killed, and are a failure."""
    tag = {TAG: uuid.uuid4().hex}
    try:
        yield tag
    finally:
        left = carrying(tag)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
    assert not left, f"left behind: {left}"


def _wait_for_stragglers(tag):
    deadline = time.monotonic() + 20
    while carrying(tag) and time.monotonic() < deadline:
        time.sleep(0.03)


def carrying(tag):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(TAG) == tag[TAG] and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
