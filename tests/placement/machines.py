"""Recorded and generated machines as plain JSON, and the jobs to plan on them."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "data" / "machines"
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}


def path_of(name):
    return FOLDER / f"{name}.json"


def cpu_set(text):
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def cpu_list(cpus):
    return ",".join(map(str, sorted(cpus)))


def all_cpus(machine):
    return {cpu for core in machine["cores"] for cpu in core}


def _cpus(cores):
    return {cpu for core in cores for cpu in core}


def allocations(machine):
    """Named sets of allowed CPUs, as schedulers and administrators make them."""
    cores, everything = machine["cores"], all_cpus(machine)
    first_socket = cpu_set(machine["packages"][0])
    in_first = [core for core in cores if core[0] in first_socket]
    elsewhere = [core for core in cores if core[0] not in first_socket]
    found = {
        "whole node": everything,
        "half a node": _cpus((in_first + elsewhere)[: len(cores) // 2]),
        "first cores reserved": _cpus(cores[2:]),
        "one core of each cache reserved": _cpus(
            core for core in cores if core[0] not in {min(cpu_set(cache)) for cache in machine["l3"]}
        ),
        "one thread of each core": {core[0] for core in cores},
        "lopsided": _cpus(in_first + elsewhere[:1]) if elsewhere else _cpus(cores[: len(cores) // 4 + 1]),
        "scattered": _cpus(cores[::3]),
        "three cores": _cpus(cores[:3]),
        "far from the first GPU": everything - cpu_set(machine["gpus"][0]["cpus"]),
        "far from every GPU": everything.difference(*(cpu_set(gpu["cpus"]) for gpu in machine["gpus"])),
    }
    return {name: cpus for name, cpus in found.items() if cpus}


def jobs(machine):
    """Named lists of each rank's GPU number."""
    gpus = list(range(len(machine["gpus"])))
    return {
        "all GPUs": gpus,
        "permuted": gpus[1::2][::-1] + gpus[::2],
        "first half": gpus[: len(gpus) // 2],
        "every other": gpus[::2],
        "all but one": gpus[1:],
        "last": gpus[-1:],
        "two ranks on one": [0, 0],
        "two ranks on the first, one on the others": [0, *gpus],
        "two ranks on each": gpus * 2,
        "three CPU ranks": [None] * 3,
    }


def build(sockets, nodes, caches, cores, threads, *, numbering="apart", small=0):
    """A machine without GPUs. Each count is per unit of the one before; ``small`` adds one-thread cores."""
    places = [
        (socket, node, cache, 1 if core >= cores else threads)
        for socket in range(sockets)
        for node in range(socket * nodes, (socket + 1) * nodes)
        for cache in range(node * caches, (node + 1) * caches)
        for core in range(cores + small)
    ]
    order = {
        "apart": lambda at, thread: (thread, at),
        "adjacent": lambda at, thread: (at, thread),
        "sockets in turn": lambda at, thread: (thread, at % (len(places) // sockets), at),
    }[numbering]
    slots = [(at, thread) for at, place in enumerate(places) for thread in range(place[3])]
    numbered = [[] for _ in places]
    for cpu, (at, _) in enumerate(sorted(slots, key=lambda slot: order(*slot))):
        numbered[at].append(cpu)

    def level(field):
        groups = {}
        for place, core in zip(places, numbered, strict=True):
            groups.setdefault(place[field], []).extend(core)
        return [cpu_list(cpus) for cpus in groups.values()]

    numa = {str(node): cpus for node, cpus in enumerate(level(1))}
    return {"cores": numbered, "packages": level(0), "numa": numa, "l3": level(2), "gpus": []}


def add_gpu(machine, node):
    cpus = cpu_list(all_cpus(machine)) if node < 0 else machine["numa"][str(node)]
    machine["gpus"].append({"pci": f"0000:{len(machine['gpus']) + 1:02x}:00.0", "numa": node, "cpus": cpus})


def random_machine(random):
    threads = random.choice([1, 2, 2, 4])
    hybrid = threads > 1 and random.random() < 0.15
    machine = build(
        sockets=1 if hybrid else random.choice([1, 2, 2, 4]),
        nodes=1 if hybrid else random.choice([1, 2, 4]),
        caches=random.choice([1, 2, 3]),
        cores=random.randint(1, 5),
        threads=threads,
        numbering=random.choice(["apart", "adjacent", "sockets in turn"]),
        small=random.randint(1, 8) if hybrid else 0,
    )
    nodes = range(len(machine["numa"]))
    gpu_nodes = [-1] if random.random() < 0.15 else random.sample(nodes, random.randint(1, len(nodes)))
    for _ in range(random.randint(1, 10)):
        add_gpu(machine, random.choice(gpu_nodes))
    for _ in range(random.choice([0, 0, 3])):
        machine["numa"][str(len(machine["numa"]))] = ""
    return machine


def random_job(random, machine):
    gpus = range(len(machine["gpus"]))
    return random.choice(
        [
            random.sample(gpus, len(gpus)),
            random.sample(gpus, random.randint(1, len(gpus))),
            random.choices(gpus, k=random.randint(1, 12)),
            [None] * random.randint(1, 9),
        ]
    )


def random_allocation(random, machine):
    cores, everything = machine["cores"], sorted(all_cpus(machine))
    start = random.randrange(len(cores))
    return random.choice(
        [
            set(everything),
            _cpus(random.sample(cores, max(1, len(cores) - random.randint(1, 3)))),
            _cpus(cores[start : start + random.randint(1, len(cores))]),
            _cpus(random.sample(cores, random.randint(1, len(cores)))),
            set(random.sample(everything, random.randint(1, len(everything)))),
        ]
    )
