"""The verdict and the labelled lines that the text and HTML reports share."""

import signal
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from lightning_distinit.doctor.checks.preemption import fatal_wrappers
from lightning_distinit.doctor.diagnosis import Diagnosis
from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.signal_option import SignalOption
from lightning_distinit.doctor.wording import count, figure, grouped, hosts, machines, size
from lightning_distinit.errors import few

Lines = list[tuple[str, str]]


@dataclass(frozen=True)
class Measure:
    """A per-rank measurement, and the id of the finding that names the ranks that are slow in it."""

    name: str
    unit: str
    of: Callable[[Record], float | None]
    finding: str = ""


MEASURES = (
    Measure("latency", "us", lambda record: record.latency_us),
    Measure("node to node", "GB/s", lambda record: record.link_gb_per_s, "slow-link"),
    Measure("host to GPU", "GB/s", lambda record: record.copy_gb_per_s, "slow-copy"),
    Measure("compute", "GFLOP/s", lambda record: max(record.gflops, default=None), "slow-compute"),
    Measure("by CPU time", "GFLOP/s", lambda record: record.cpu_time_gflops),
    Measure("core share", "%", lambda record: 100 * (record.core_share or 0), "partial-core"),
)


def verdict(diagnosis: Diagnosis) -> str:
    errors = sum(finding.severity == "error" for finding in diagnosis.findings)
    counts = {"error": errors, "warning": len(diagnosis.findings) - errors}
    found = " and ".join(count(number, noun) for noun, number in counts.items() if number) or "no findings"
    return f"Training would {'not work' if errors else 'work'}: {found}."


def sections(records: Sequence[Record]) -> dict[str, Lines]:
    found = {
        "Launch": _launch(records),
        "Connection": _connection(records),
        "Agreement": _agreement(records),
        "Placement": _placement(records),
        "Speed": _speed(records),
        "Preemption": _preemption(records),
    }
    kept = {title: [line for line in lines if line[1]] for title, lines in found.items()}
    return {title: lines for title, lines in kept.items() if lines}


def _launch(records: Sequence[Record]) -> Lines:
    first = records[0]
    if not first.launcher:
        return []
    nodes = f" on {count(first.num_nodes, 'node')}" if first.num_nodes else ""
    return [
        ("launcher", f"{first.launcher}. {first.reason}"),
        (
            f"rank {first.rank} read",
            " ".join(f"{name}={value}" for name, value in first.launch_variables.items()),
        ),
        (
            "job",
            count(first.world_size, "rank") + nodes + (f", backend {first.backend}" if first.backend else ""),
        ),
        ("hosts", hosts(records)),
    ]


def _connection(records: Sequence[Record]) -> Lines:
    first = records[0]
    if first.world_size == 1 or first.stage == "load":
        return []
    # What matters is how the address resolves on the other nodes.
    others = [record for record in records if record.host != first.host] or records
    targets = [
        ip for ip in dict.fromkeys(ip for r in others for ip in r.resolved or ()) if ip != first.address
    ]
    address = f"{first.address}:{first.port}" + (f" ({few(targets)})" if targets else "")
    arrived = sum(record.has_arrived for record in records)
    return [("address", first.address and address), ("arrived", f"{arrived:,} of {first.world_size:,} ranks")]


def _agreement(records: Sequence[Record]) -> Lines:
    def listed(chosen: Callable[[Record], Mapping[str, str] | None], separator: str) -> list[str]:
        known = [found for found in map(chosen, records) if found is not None]
        names = dict.fromkeys(name for found in known for name in found)
        values = {name: dict.fromkeys(found.get(name, "(none)") for found in known) for name in names}
        return [f"{name}{separator}{few(list(seen), 3, ' or ')}" for name, seen in values.items()]

    return [
        ("versions", ", ".join(listed(lambda record: record.versions or None, " "))),
        ("variables", few(listed(lambda record: record.variables, "="), 30)),
    ]


def _placement(records: Sequence[Record]) -> Lines:
    def least(of: Callable[[Record], int | None], describe: Callable[[int], str]) -> str:
        values = [value for record in records if (value := of(record)) is not None]
        return describe(min(values)) if values else "unlimited"

    models = grouped((record for record in records if record.model), lambda record: record.model)
    limits = (
        f"/dev/shm {least(lambda record: record.shm_free_bytes, lambda free: f'{size(free)} free')},"
        f" locked memory {least(lambda record: record.locked_memory_bytes, size)},"
        f" open files {least(lambda record: record.open_files, str)}"
    )
    leaders = [node[0] for node in machines(records) if node[0].infiniband]
    fabrics = grouped(leaders, lambda record: few(record.infiniband, 8))
    return [
        ("devices", few([f"{model} ({count(len(group), 'rank')})" for model, group in models.items()])),
        ("limits", limits if any(record.open_files for record in records) else ""),
        ("InfiniBand", few([f"{names} on {hosts(group)}" for names, group in fabrics.items()], 3, "; ")),
    ]


def _speed(records: Sequence[Record]) -> Lines:
    lines = []
    if one := next((record for record in records if record.bus_gb_per_s), None):
        network = f", NCCL network {one.network}" if one.network else ""
        sums = "WRONG" if any(record.wrong_sums for record in records) else "right"
        rate = f"{figure(one.bus_gb_per_s or 0)} GB/s bus bandwidth at {size(one.all_reduce_bytes or 0)}"
        lines.append(("all-reduce", f"{rate}, sums {sums}{network}"))
    for measure in MEASURES:
        if values := sorted(filter(None, map(measure.of, records))):
            low, high = values[0], values[-1]
            text = f"{figure(statistics.median(values))} {measure.unit}"
            spread = f" (median; {figure(low)} to {figure(high)})" if figure(low) != figure(high) else ""
            lines.append((measure.name, text + spread))
    return lines


def _preemption(records: Sequence[Record]) -> Lines:
    main = records[0]
    guard = {True: "all ranks reached the coordinator", False: "off", None: ""}[main.has_monitor]
    if not main.slurm_job:
        return [("failure guard", guard)]
    if main.seconds_left is not None:
        limit = f"{timedelta(seconds=main.seconds_left)} left"
    else:
        limit = "none" if main.has_time_limit is False else "unknown"
    if main.is_batch_job is False:
        requeue = "not possible: Slurm requeues only sbatch's jobs"
    else:
        answers = {True: "scontrol answers, and Slurm allows it", False: "not allowed without --requeue"}
        requeue = "unknown" if main.may_requeue is None else answers[main.may_requeue]
    option = SignalOption.parse(main.signal_option)
    fatal = {
        one.name: dict.fromkeys(name for record in records for name in fatal_wrappers(record, one))
        for one in (signal.SIGTERM, option.signal if option else signal.SIGUSR1)
    }
    return [
        ("failure guard", guard),
        ("time limit", limit),
        ("signal", _signal(option) if main.is_batch_job else ""),
        (
            "wrappers",
            "; ".join(f"{one} would kill {few(list(names))}" for one, names in fatal.items() if names),
        ),
        ("requeue", requeue),
        ("KillWait", "" if main.kill_wait_s is None else f"{main.kill_wait_s} s from SIGTERM to SIGKILL"),
    ]


def _signal(option: SignalOption | None) -> str:
    if option is None:
        return "none in the batch script, and Slurm doesn't show one from sbatch's command line"
    name = option.signal.name
    text = f"{name}{' to the batch script' * option.is_for_batch_shell}, {option.seconds} s before the limit"
    return text if name in ("SIGUSR1", "SIGTERM") else f"{text}; the script needs requeue_signal='{name}'"
