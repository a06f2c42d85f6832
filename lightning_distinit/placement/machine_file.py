"""Reads and writes machine files, in the JSON format of ``docs/machine-format.md``."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_distinit.errors import shorten
from lightning_distinit.placement.machine import Gpu, Machine
from lightning_distinit.ranges import CPU_LIMIT, format_ranges, parse_ranges

VERSION = 1

_MAX_BYTES = 2 << 20
_MAX_NODES = 1024  # As many as Linux can be built for.
_MAX_GPUS = 256
#: The most groups of CPUs that differ in which GPUs they are local to. A real server has one for each node.
_MAX_REGIONS = 64
_PCI = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def read_machine(path: Path) -> Machine:
    """Read a machine file, or raise a ValueError that names the file and the field."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Can't read the machine file {path}: {error.strerror}.") from None
    try:
        return _machine(_decode(data))
    except ValueError as error:
        raise ValueError(f"{path}: {error} `distinit topology --json` writes a valid file.") from None


def from_json(text: str) -> Machine:
    return _machine(_decode(text.encode()))


def to_json(machine: Machine) -> str:
    """The text of a machine file, with one field on each line."""
    fields: dict[str, object] = {
        "version": VERSION,
        "name": machine.name,
        "source": machine.source,
        "cores": [sorted(core) for core in machine.cores],
        "packages": [format_ranges(cpus) for cpus in machine.packages],
        "numa": {node: format_ranges(cpus) for node, cpus in machine.numa.items()},
        "l3": [format_ranges(cpus) for cpus in machine.l3],
        "gpus": [{"pci": gpu.pci, "numa": gpu.numa, "cpus": format_ranges(gpu.cpus)} for gpu in machine.gpus],
    }
    if machine.distances:
        fields["distances"] = dict(machine.distances)
    if machine.efficiency:
        fields["efficiency"] = format_ranges(machine.efficiency)
    return "{\n" + ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in fields.items()) + "\n}"


def _decode(data: bytes) -> object:
    if len(data) > _MAX_BYTES:
        # The field that is still open where reading stopped is the one that has grown.
        opened = re.findall(rb'"(name|source|cores|packages|l3|gpus|distances|numa(?="\s*:\s*\{))"', data)
        where = f", and {opened[-1].decode()} has not ended by then" if opened else ""
        raise ValueError(f"the file is larger than {_MAX_BYTES >> 20} MiB{where}.")
    try:
        # JSON's own detection covers a byte-order mark, and the UTF-16 that PowerShell writes. Bytes of
        # an older Windows encoding can only be in free text.
        text = data.decode(json.detect_encoding(data), errors="replace")
        return json.loads(text, object_pairs_hook=_unique, parse_int=_whole_number)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except RecursionError:
        raise ValueError("the lists are nested too deeply.") from None


def _whole_number(digits: str) -> int | str:
    """Keep a very long number as text, so that the error about it can name its field."""
    return int(digits) if len(digits) < 20 else digits


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {shorten(name)!r} appears twice in one object.")
        fields[name] = value
    return fields


def _machine(document: object) -> Machine:
    given = _object(document, "the file", required=())
    fields = {name: value for name, value in given.items() if value is not None}
    version = fields.get("version", VERSION)
    if version != VERSION or isinstance(version, bool):
        raise _wrong("version", version, f"{VERSION}, the only one that this release reads")
    _object(fields, "the file", required=("cores", "packages", "numa", "gpus"))

    cores = _disjoint(_entries(fields["cores"], "cores", CPU_LIMIT), None)
    if not cores or not all(cores):
        raise _wrong("cores", fields["cores"], "a list of each core's CPUs, like [[0, 2], [1, 3]]")
    cpus = frozenset().union(*cores)
    packages = _disjoint(_entries(fields["packages"], "packages", CPU_LIMIT), cpus)
    nodes = _by_node(fields["numa"], "numa")
    members = _disjoint(((f'numa["{node}"]', value) for node, value in nodes.items()), cpus)
    numa = dict(zip(nodes, members, strict=True))
    for name, groups in ("packages", packages), ("numa", members):
        _check_holds_cores(name, groups, cores)

    return Machine(
        cores=cores,
        packages=packages,
        numa=numa,
        l3=_disjoint(_entries(fields.get("l3", []), "l3", CPU_LIMIT), cpus),
        gpus=_gpus(fields["gpus"], numa, cpus),
        distances=_distances(fields.get("distances", {}), numa),
        efficiency=_cpu_set(fields.get("efficiency", ""), "efficiency", cpus),
        name=_text(fields.get("name", ""), "name"),
        source=_text(fields.get("source", ""), "source"),
    )


def _gpus(value: object, numa: Mapping[int, frozenset[int]], cpus: frozenset[int]) -> tuple[Gpu, ...]:
    gpus: dict[str, Gpu] = {}
    regions = [cpus]
    for name, entry in _entries(value, "gpus", _MAX_GPUS):
        fields = _object(entry, name, required=("pci", "numa", "cpus"))
        match = _PCI.fullmatch(_text(fields["pci"], f"{name}.pci").strip().lower())
        if not match:
            raise _wrong(f"{name}.pci", fields["pci"], 'a PCI id like "0000:07:00.0"')
        pci = f"{int(match[1], 16):04x}:{match[2]}"
        if pci in gpus:
            raise ValueError(f"{name}.pci is {pci}, which an earlier GPU has. List each GPU once.")
        node = fields["numa"]
        if type(node) is not int or (node != -1 and node not in numa):
            raise _wrong(f"{name}.numa", node, f"-1 or one of the nodes {shorten(format_ranges(numa))}")
        local = _cpu_set(fields["cpus"], f"{name}.cpus", cpus)
        gpus[pci] = Gpu(pci, node, local)
        regions = [part for region in regions for part in (region & local, region - local) if part]
        if len(regions) > _MAX_REGIONS:
            raise ValueError(
                f"{name}.cpus and those before it cut the CPUs into {len(regions)} groups, but at most "
                f"{_MAX_REGIONS} are supported."
            )
    return tuple(gpus.values())


def _distances(value: object, numa: Mapping[int, object]) -> dict[int, tuple[int, ...]]:
    rows = {}
    for node, row in _by_node(value, "distances").items():
        if node not in numa:
            raise ValueError(f"distances has a row for node {node}, which is not in numa.")
        if not isinstance(row, list) or len(row) != len(numa) or any(type(item) is not int for item in row):
            raise _wrong(f'distances["{node}"]', row, f"a list of {len(numa)} whole numbers, one a node")
        rows[node] = tuple(row)
    return rows


def _by_node(value: object, name: str) -> dict[int, object]:
    fields = _object(value, name, required=())
    for key in fields:
        if not re.fullmatch(r"0|[1-9][0-9]{0,3}", key) or int(key) >= _MAX_NODES:
            raise ValueError(f"{name} has the key {shorten(key)!r}. Use node numbers, 0 to {_MAX_NODES - 1}.")
    return {int(key): fields[key] for key in sorted(fields, key=int)}


def _disjoint(
    entries: Iterable[tuple[str, object]], cpus: frozenset[int] | None
) -> tuple[frozenset[int], ...]:
    groups, owner = [], dict[int, str]()
    for name, value in entries:
        groups.append(_cpu_set(value, name, cpus))
        for cpu in sorted(groups[-1]):
            if owner.setdefault(cpu, name) != name:
                raise ValueError(f"CPU {cpu} is in both {owner[cpu]} and {name}. Keep it in one.")
    return tuple(groups)


def _check_holds_cores(name: str, groups: Iterable[frozenset[int]], cores: Iterable[frozenset[int]]) -> None:
    group_of = {cpu: group for group in groups for cpu in group}
    for at, core in enumerate(cores):
        if not core <= group_of.get(min(core), frozenset()):
            raise ValueError(f"no entry of {name} holds all of cores[{at}], CPUs {format_ranges(core)}.")


def _cpu_set(value: object, name: str, known: frozenset[int] | None) -> frozenset[int]:
    if isinstance(value, str):
        cpus = parse_ranges(value, name)
    elif isinstance(value, list) and all(type(cpu) is int and 0 <= cpu < CPU_LIMIT for cpu in value):
        cpus = frozenset(value)
    else:
        raise _wrong(name, value, f'CPUs below {CPU_LIMIT}, written like "0-3,8" or [0, 1]')
    if known is not None and cpus - known:
        raise ValueError(f"{name} names CPU {shorten(format_ranges(cpus - known))}, which is not in cores.")
    return cpus


def _entries(value: object, name: str, limit: int) -> list[tuple[str, object]]:
    if not isinstance(value, list):
        raise _wrong(name, value, "a list")
    if len(value) > limit:
        raise ValueError(f"{name} has {len(value)} entries, but at most {limit} are supported.")
    return [(f"{name}[{at}]", entry) for at, entry in enumerate(value)]


def _object(value: object, name: str, required: Iterable[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(name, value, "a JSON object")
    if missing := [field for field in required if field not in value]:
        raise ValueError(f"{name} lacks {' and '.join(missing)}.")
    return value


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise _wrong(name, value, "a string")
    return value


def _wrong(name: str, value: object, wanted: str) -> ValueError:
    shown = ""
    for piece in json.JSONEncoder().iterencode(value):  # Piece by piece, as the value may be huge.
        shown += piece
        if shorten(shown) != shown:
            break
    return ValueError(f"{name} is {shorten(shown)}, but must be {wanted}.")
