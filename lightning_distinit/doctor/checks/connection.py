"""Checks that all ranks started, joined the rendezvous and completed every collective."""

import ipaddress
from collections.abc import Iterator, Sequence

from lightning_distinit.doctor.records import STAGES, Finding, Record
from lightning_distinit.doctor.wording import grouped, hosts, numbers, sentence, who
from lightning_distinit.errors import few
from lightning_distinit.ranges import name_ranks

_HANGS = "A job would wait at its start until its timeout."
_SET_ADDRESS = "Set MASTER_ADDR to a name of rank 0's host that all nodes can reach"
_INTERFACE = (
    "Set {0}_SOCKET_IFNAME to an interface on which all nodes reach each other, and check that no firewall"
    " is between them."
)
_MOST_ERRORS = 3


def check(records: Sequence[Record]) -> Iterator[Finding]:
    yield from _errors(records)
    if any(record.is_starting for record in records):
        yield from _rendezvous(records)
    else:
        yield from _missing(records)
    yield from _stuck(records)
    if wrong := [record for record in records if record.wrong_sums]:
        yield Finding(
            "wrong-sum",
            "error",
            numbers(wrong),
            f"All-reduce gave a wrong sum to {who(wrong)}.",
            "Gradients would be corrupted with no error.",
            "Don't train here. Try NCCL_P2P_DISABLE=1, then NCCL_IB_DISABLE=1, to find the faulty path, and"
            " tell the administrator.",
        )


def _errors(records: Sequence[Record]) -> Iterator[Finding]:
    first = records[0]
    if first.is_port_taken:
        yield Finding(
            "port-taken",
            "error",
            [first.rank],
            f"Port {first.port} of {first.host} is in use, so rank 0 can't listen on it.",
            "The other ranks find rank 0 there, so a job would fail at its start.",
            "Set MASTER_PORT to a free port, or unset it. Check for an earlier job that is still running.",
        )
    failed = [record for record in records if record.error and not record.is_port_taken]
    # When one rank fails in a collective, its peers fail with other messages, so group those by stage only.
    groups = grouped(failed, lambda record: (record.stage_index, record.error if record.is_starting else ""))
    for _, group in sorted(groups.items())[:_MOST_ERRORS]:
        one = group[0]
        texts = sorted(grouped(group, lambda record: record.error).items(), key=lambda item: len(item[1]))
        error, reporters = min(texts, key=lambda item: "peer" in item[0] or "remote" in item[0])
        source = "" if len(texts) == 1 else f" Rank {reporters[0].rank} says:"
        seen = f"{sentence(who(group))} failed while {STAGES[one.stage]}.{source} {error}"
        yield Finding("failed", "error", numbers(group), seen, "A job would fail in the same way.", _fix(one))


def _rendezvous(records: Sequence[Record]) -> Iterator[Finding]:
    first = records[0]
    main = first if first.rank == 0 else None
    waiting = [record for record in records if record.stage == "meet" and not record.error]
    not_joined = [record for record in waiting if not record.has_arrived and record.rank]
    if main and main.has_arrived and not not_joined and len(records) < main.world_size:
        not_joined = [main] if _address_fault(main, main) else []  # The missing ranks use this address too.
    faults = grouped(not_joined, lambda record: _address_fault(record, main))
    unexplained = faults.pop("", [])
    for fault, group in list(faults.items())[:_MOST_ERRORS]:
        is_set = "MASTER_ADDR" in group[0].launch_variables
        fix = f"{_SET_ADDRESS}, such as {main.host}" if main else _SET_ADDRESS
        yield Finding(
            "wrong-address",
            "error",
            numbers(group),
            f"For {who(group)}, {'MASTER_ADDR=' if is_set else 'the address '}{group[0].address} {fault}.",
            f"Ranks look for rank 0 there. {_HANGS}",
            fix + (", or unset it." if is_set and group[0].launcher != "torchrun" else "."),
        )
    if unexplained and (main is None or main.has_arrived):
        places = few(list(grouped(unexplained, _where)))
        state = (
            f"though it listens on port {main.port} of {main.host}" if main else "and no word came from it"
        )
        yield Finding(
            "unreachable",
            "error",
            numbers(unexplained),
            f"{sentence(who(unexplained))} could not reach rank 0 at {places}, {state}.",
            _HANGS,
            ("" if main else "Check that rank 0 was started, and read its output. ")
            + "Give all ranks the same MASTER_ADDR and MASTER_PORT, and open that port in any firewall.",
        )
    if first.stage != "load" and (main or not not_joined):  # Only joined ranks know who is missing.
        yield from _missing(records)


def _address_fault(record: Record, main: Record | None) -> str:
    if record.resolved is None:
        return ""
    if not record.resolved:
        return "does not resolve"
    target = ", ".join(record.resolved)
    if all(ipaddress.ip_address(address).is_loopback for address in record.resolved):
        if record is main:  # Many hosts resolve their own name to 127.0.1.1, yet others can reach them.
            is_elsewhere = (record.num_nodes or 1) > 1 and record.address in (*record.resolved, "localhost")
        else:
            is_elsewhere = record.host != main.host if main else bool(record.node_rank)
        return f"is a loopback address ({target}), which leads to no other node" if is_elsewhere else ""
    if main and ((record.is_own_address and record.host != main.host) or _points_elsewhere(record, main)):
        return f"is {target}, but rank 0 runs on {main.host}, which doesn't have that address"
    return ""


def _points_elsewhere(record: Record, main: Record) -> bool:
    """Whether the address is not rank 0's. It may be forwarded, so this counts only if joining failed."""
    return record is not main and record.resolved == main.resolved and main.is_own_address is False


def _where(record: Record) -> str:
    return f"{record.address}:{record.port}" if record.address else "the address that the launcher gives"


def _missing(records: Sequence[Record]) -> Iterator[Finding]:
    first = records[0]
    missing = sorted(set(range(first.world_size)) - set(numbers(records)))
    if not missing or first.is_port_taken:
        return
    if first.is_starting:
        seen = f"{sentence(name_ranks(missing))} of {first.world_size} did not arrive at {_where(first)}."
        fix = (
            "Read the launcher's output for ranks that failed to start, and check the number of tasks"
            " (WORLD_SIZE) and that their nodes can reach that port. If they are only slow, raise --timeout."
        )
        yield Finding("missing-ranks", "error", missing, seen, _HANGS, fix)
    else:
        yield _silent(missing, f"{sentence(name_ranks(missing))} arrived, but then stopped answering.")


def _stuck(records: Sequence[Record]) -> Iterator[Finding]:
    if silent := [record for record in records if not record.is_final]:
        stage = min(silent, key=lambda record: record.stage_index).stage
        yield _silent(numbers(silent), f"{sentence(who(silent))} stopped answering while {STAGES[stage]}.")
    has_all_ranks = len(records) >= records[0].world_size
    if silent or not has_all_ranks or any(record.error for record in records):
        return
    earliest = min(records, key=lambda record: record.stage_index)
    is_explained = earliest.stage == "meet" and not all(record.has_arrived for record in records[1:])
    if earliest.stage != "done" and not (is_explained and records[0].has_arrived):
        behind = [record for record in records if record.stage == earliest.stage]
        yield Finding(
            "hung",
            "error",
            numbers(behind),
            f"Time ran out for {who(behind)} while {STAGES[earliest.stage]}.",
            "A job would hang there too.",
            f"{_fix(earliest)} If it is only slow, raise --timeout.",
        )


def _silent(ranks: Sequence[int], seen: str) -> Finding:
    return Finding(
        "silent-ranks",
        "error",
        ranks,
        seen,
        "A rank that is killed, stopped or cut off stops the whole job.",
        "Look for a crash or a lack of memory in its output and in dmesg. Ask for more with --mem, or leave"
        " its node out with --exclude.",
    )


def _fix(record: Record) -> str:
    if record.stage == "load":
        return "Do as the message says, or repair this node's Python environment."
    if record.stage == "meet":
        return (
            "Do as the message says."
            if record.error
            else f"Check nvidia-smi and the ports of {hosts([record])}."
        )
    if record.stage == "monitor":
        return "Check that each rank may start a process, and can reach any port of rank 0's host."
    if record.stage in ("device", "copy", "compute"):
        return "Check the node with nvidia-smi and dmesg, or leave it out with --exclude."
    if record.backend == "nccl":
        more = " NCCL_DEBUG=INFO shows more; NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 each rule out a path."
        return _INTERFACE.format("NCCL") + more
    return _INTERFACE.format("GLOO")
