"""Records of jobs that can't be run here, placed by the real planner on recorded servers."""

import random
from dataclasses import replace
from functools import cache

from lightning_distinit.doctor.records import Record
from lightning_distinit.placement.machine_file import read_machine, to_json
from lightning_distinit.placement.planner import RankResources, plan
from lightning_distinit.ranges import format_ranges
from tests.support.processes import ROOT

HOSTILE = '"><script>document.title="owned"</script><img src=x>\x1b[2J\x1b]0;owned\x07\u202e\nERROR forged'


@cache
def server(name):
    return read_machine(ROOT / f"tests/data/machines/{name}.json")


@cache
def _placements(name):
    machine = server(name)
    bindings = plan(
        machine, [RankResources(rank, gpu.pci, machine.cpus) for rank, gpu in enumerate(machine.gpus)]
    )
    return [
        {
            "local_rank": local_rank,
            "device": f"cuda:{local_rank}",
            "gpu": gpu.pci,
            "gpu_pci": gpu.pci,
            "gpu_cpus": format_ranges(machine.local_cpus(gpu)),
            "machine": "" if local_rank else to_json(replace(machine, name="")),
            "allowed": format_ranges(machine.cpus),
            "cpus": format_ranges(binding.cpus),
            "cores": format_ranges(machine.layout[core].cpus[0] for core in machine.cores_of(binding.cpus)),
            "loader_cores": len(machine.cores_of(binding.cpus)),
            "numa": binding.numa,
            "model": f"GPU of {name}",
        }
        for local_rank, (gpu, binding) in enumerate(zip(machine.gpus, bindings, strict=True))
    ]


def healthy(servers):
    """The records of a finished run on these servers, with measurements that vary by 5%."""
    scatter = random.Random(0)
    placements = [(node, placement) for node, name in enumerate(servers) for placement in _placements(name)]

    def about(value):
        return value * scatter.uniform(0.95, 1.05)

    links = [about(22) for _ in servers]
    return [
        Record(
            rank,
            len(placements),
            f"gpu{node + 1:03}",
            stage="done",
            launcher="slurm",
            reason="srun started this process.",
            launch_variables={"SLURM_PROCID": str(rank)},
            node_rank=node,
            num_nodes=len(servers),
            address="gpu001",
            port=12345,
            resolved=["10.77.0.11"],
            is_own_address=node == 0,
            has_arrived=True,
            versions={"Python": "3.11.7", "torch": "2.6.0", "NCCL": "2.21.5", "driver": "550.54"},
            variables={"NCCL_SOCKET_IFNAME": "ib0"},
            backend="nccl",
            shm_free_bytes=500 << 30,
            open_files=65536,
            infiniband=["mlx5_0", "mlx5_1"],
            network="IB",
            latency_us=about(120),
            bus_gb_per_s=150.0,
            all_reduce_bytes=256 << 20,
            link_gb_per_s=links[node],
            copy_gb_per_s=about(24),
            gflops=[about(250_000) for _ in range(3)],
            **placement,
        )
        for rank, (node, placement) in enumerate(placements)
    ]


def changed(records, ranks, **changes):
    return [replace(record, **changes) if record.rank in ranks else record for record in records]


def troubled():
    """1,024 ranks on two kinds of node, with a slow node, slow ranks, and hostile names and values."""
    records = healthy(["dgx-a100"] * 120 + ["dgx-h100"] * 8)
    records = changed(records, range(320, 328), gflops=[120_000.0])
    records = changed(records, [777], copy_gb_per_s=6.0)
    records = changed(records, range(8, 16), host=HOSTILE)
    return changed(records, range(5, 1024, 7), variables={"NCCL_SOCKET_IFNAME": HOSTILE})
