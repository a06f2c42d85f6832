"""The rules of docs/internals.md as a checker. It reads plain JSON and shares no code with the planner."""

from collections import Counter
from fractions import Fraction
from itertools import combinations

from tests.placement.machines import all_cpus, cpu_set


def broken_rules(machine, gpus, allowed, bindings):
    """The numbers of the rules that ``bindings``, a (CPUs, memory nodes) pair for each rank, breaks."""
    return sorted({rule for rule, holds in _checks(machine, gpus, allowed, bindings) if not holds})


def _checks(machine, gpus, allowed, bindings):
    core_of = {cpu: tuple(core) for core in machine["cores"] for cpu in core}
    sockets = [cpu_set(package) for package in machine["packages"]]
    nodes = {int(node): cpu_set(cpus) for node, cpus in machine["numa"].items()}

    def cores(cpus):
        return frozenset(core_of[cpu] for cpu in cpus & allowed)

    def near(gpu):
        anywhere = gpu is None or machine["gpus"][gpu]["numa"] == -1
        return all_cpus(machine) if anywhere else cpu_set(machine["gpus"][gpu]["cpus"])

    ranks = range(len(gpus))
    every_gpu = range(len(machine["gpus"]))
    usable = cores(allowed)
    local_to = {gpu: cores(near(gpu)) for gpu in [None, *every_gpu]}
    local = [local_to[gpu] for gpu in gpus]
    package = [frozenset().union(*(socket for socket in sockets if socket & near(gpu))) for gpu in gpus]
    socket = [cores(cpus) for cpus in package]
    own = [cores(set(cpus)) for cpus, _ in bindings]
    load = Counter(core for held in own for core in held)

    for near_gpu, (cpus, numa) in zip(package, bindings, strict=True):
        yield 1, bool(cpus) and set(cpus) <= allowed
        counted = set(cpus) & near_gpu or set(cpus)
        yield 6, set(numa) == {node for node in nodes if nodes[node] & counted}

    if len(usable) < len(gpus):  # Then the fourth rule is that they share evenly: the same time for each.
        yield 4, len({load[core] for core in usable}) == 1
        yield 4, len({sum(Fraction(1, load[core]) for core in held) for held in own}) == 1
        return

    yield 2, max(load.values(), default=0) == 1
    for held, (cpus, _) in zip(own, bindings, strict=True):
        yield 2, set(cpus) == allowed & {cpu for core in held for cpu in core}

    def kept_for(tiers):
        return {core for rank in ranks for core in own[rank] & tiers[rank]}

    for rank in ranks:
        if own[rank] - local[rank]:
            yield 3, local[rank] <= kept_for(local)
        if own[rank] - socket[rank]:
            yield 3, socket[rank] <= kept_for(socket) and len(socket[rank]) < package.count(package[rank])

    for one, other in combinations(ranks, 2):
        if near(gpus[one]) == near(gpus[other]):
            yield 4, abs(len(own[one]) - len(own[other])) <= 1
            kinds = Counter(map(len, own[one]))
            kinds.subtract(map(len, own[other]))
            yield 4, all(abs(difference) <= 1 for difference in kinds.values())

    all_in_use = None in gpus or all(gpu in gpus for gpu in every_gpu if local_to[gpu])
    if all_in_use:
        # No rank holds a non-local core that a rank of that socket with two fewer cores could have.
        for larger, smaller in ((a, b) for a in ranks for b in ranks if len(own[a]) > len(own[b]) + 1):
            spare = (own[larger] & socket[smaller]).difference(*local)
            yield 4, not spare and not (own[larger] - local[larger]) & local[smaller]
            yield 4, not (own[larger] - local[larger]) & socket[smaller]
            yield 4, bool(local[smaller]) or not own[larger] & socket[smaller]
        for rank in ranks:
            yield 5, all(load[core] for core in socket[rank])
        return
    parts = [
        len(near_rank) // max(sum(local_to[gpu] == near_rank for gpu in every_gpu), local.count(near_rank))
        for near_rank in local
    ]
    # A rank with no local core must have one from somewhere, even if it comes out of another's part.
    needs = [max(part, 1) for part in parts]
    enough = sum(needs) <= len(usable) and all(
        sum(needs[other] for other in ranks if package[other] == package[rank]) <= len(socket[rank])
        for rank in ranks
        if parts[rank]
    )
    if enough:
        for rank in ranks:
            yield 5, len(own[rank] & local[rank]) >= parts[rank]
