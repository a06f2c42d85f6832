"""Prints how long the planner takes on a very large machine. Run it with ``python -m``."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from lightning_distinit.placement.machine_file import read_machine
from lightning_distinit.placement.planner import RankResources, plan
from tests.placement.machines import add_gpu, build


def milliseconds(path):
    machine = read_machine(path)  # A new one each time, as a Machine caches its layout.
    resources = [RankResources(rank, gpu.pci, machine.cpus) for rank, gpu in enumerate(machine.gpus)]
    start = time.perf_counter()
    plan(machine, resources)
    return (time.perf_counter() - start) * 1000


if __name__ == "__main__":
    document = build(sockets=4, nodes=4, caches=4, cores=8, threads=2)
    for gpu in range(16):
        add_gpu(document, gpu | 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "machine.json")
        path.write_text(json.dumps(document))
        print(f"1,024 CPUs, 16 GPUs: {statistics.median(milliseconds(path) for _ in range(51)):.1f} ms")
