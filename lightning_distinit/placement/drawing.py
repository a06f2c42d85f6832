"""Pictures of a machine and of a plan, in plain ASCII: one mark for each physical core."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from string import ascii_letters, digits

from lightning_distinit.errors import shorten
from lightning_distinit.placement.machine import Core, Machine
from lightning_distinit.placement.planner import CpuBinding, RankResources
from lightning_distinit.ranges import format_ranges

_RANK_MARKS = digits + ascii_letters
_MARKS_PER_LINE = 48
_LEGEND = {
    "o": "core",
    "e": "efficiency core",
    ":": "not allowed",
    ".": "no rank's, but open to loader workers",
    "*": "several ranks",
    "#": "one rank",
}


def draw_machine(machine: Machine, allowed: frozenset[int]) -> str:
    fastest = min(core.kind for core in machine.layout)

    def mark(core: Core) -> str:
        return ":" if allowed.isdisjoint(core.cpus) else "o" if core.kind == fastest else "e"

    rows = [
        (str(number), gpu.pci, str(gpu.numa) if gpu.numa >= 0 else "any", _cpus(machine.local_cpus(gpu)))
        for number, gpu in enumerate(machine.gpus)
    ]
    table = _table(("GPU", "PCI id", "node", "local CPUs"), rows)
    return "\n".join([*_picture(machine, mark, "oe:"), *table])


def draw_plan(machine: Machine, ranks: Sequence[RankResources], bindings: Sequence[CpuBinding]) -> str:
    allowed = frozenset().union(*{rank.allowed for rank in ranks})
    marks: dict[Core, str] = {}
    rows = []
    for entry, binding in zip(ranks, bindings, strict=True):
        rank, cores = entry.local_rank, machine.cores_of(binding.cpus)
        own = _RANK_MARKS[rank] if rank < len(_RANK_MARKS) else "#"
        for core in map(machine.layout.__getitem__, cores):
            marks[core] = "*" if core in marks else own
        gpu = next((f"{n} ({gpu.pci})" for n, gpu in enumerate(machine.gpus) if gpu.pci == entry.gpu), "-")
        label = str(rank) if own == str(rank) else f"{rank} ({own})"
        rows.append((label, gpu, str(len(cores)), format_ranges(binding.numa), _cpus(binding.cpus)))

    def mark(core: Core) -> str:
        return marks.get(core, ":" if allowed.isdisjoint(core.cpus) else ".")

    table = _table(("rank", "GPU", "cores", "memory", "CPUs"), rows)
    return "\n".join([*_picture(machine, mark, "#*.:"), *table])


def _picture(machine: Machine, mark: Callable[[Core], str], explained: str) -> Iterator[str]:
    counts = {
        "socket": len({core.package for core in machine.layout}),
        "NUMA node": len(machine.numa),
        "core": len(machine.cores),
        "CPU": len(machine.cpus),
        "GPU": len(machine.gpus),
    }
    name = shorten("".join(filter(str.isprintable, machine.name))) or "machine"
    yield f"{name}: " + ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    yield ""

    rows: list[tuple[str, ...]] = []
    for package, in_package in groupby(machine.layout, key=lambda core: core.package):
        socket = f"socket {package}"
        for node, in_node in groupby(in_package, key=lambda core: core.node):
            cores = list(in_node)
            caches = ["".join(map(mark, group)) for _, group in groupby(cores, key=lambda core: core.l3)]
            first, *more = _wrap(caches)
            gpus = format_ranges(number for number, gpu in enumerate(machine.gpus) if gpu.numa == node)
            cpus = _cpus(frozenset(cpu for core in cores for cpu in core.cpus))
            rows.append((socket, f"node {node}", first, f"CPUs {cpus}", gpus and f"GPU {gpus}"))
            rows += [("", "", line, "", "") for line in more]
            socket = ""
    yield from _aligned(rows)
    if empty := [node for node, cpus in machine.numa.items() if not cpus]:
        yield f"memory only: node {format_ranges(empty)}"

    used = set(map(mark, machine.layout))
    legend = [f"'{sign}' {_LEGEND[sign]}" for sign in explained if sign in used]
    yield ""
    yield "; ".join(["One mark for each core, grouped by L3 cache", *legend])


def _wrap(caches: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for cache in caches:
        if lines and len(lines[-1]) + len(cache) < _MARKS_PER_LINE:
            lines[-1] += f" {cache}"
        else:
            width = -(-len(cache) // -(-len(cache) // _MARKS_PER_LINE))  # Lines of equal length.
            lines += [cache[start : start + width] for start in range(0, len(cache), width)]
    return lines


def _cpus(cpus: frozenset[int]) -> str:
    """Like ``format_ranges``, but also short for evenly spaced numbers, as on interleaved sockets."""
    numbers = sorted(cpus)
    step = numbers[1] - numbers[0] if len(numbers) > 4 else 1
    if step > 1 and numbers == list(range(numbers[0], numbers[-1] + 1, step)):
        return f"{numbers[0]},{numbers[1]},...,{numbers[-1]}"
    return format_ranges(numbers)


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    return ["", *_aligned([header, *rows])] if rows else []


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
