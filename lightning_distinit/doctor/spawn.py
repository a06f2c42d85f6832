"""Starts this node's ranks when no launcher has, as Lightning would."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace

from lightning_distinit.doctor import rank
from lightning_distinit.launch import Launch, publishing
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.launch.request import unused_allocation
from lightning_distinit.rendezvous.address import free_port

_CHILD_SCRIPT = """import json, sys
sys.path[:], *arguments = json.load(sys.stdin)
from lightning_distinit.doctor.spawn import run_rank
run_rank(*arguments)"""
_SECONDS_FOR_STRAGGLERS = 4.0


def default_count() -> int:
    """One rank for each GPU."""
    try:
        import torch
    except Exception:  # The rank will hit the same error and report it.
        return 1
    return max(1, torch.cuda.device_count())


def run(count: int, settings: rank.Settings) -> int:
    launches = plan(publishing.claim_launch(), count)
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    children: list[subprocess.Popen[bytes]] = []
    try:
        for launch in launches:
            children.append(subprocess.Popen([sys.executable, "-c", _CHILD_SCRIPT], stdin=subprocess.PIPE))
            assert children[-1].stdin is not None
            with children[-1].stdin as pipe:
                pipe.write(json.dumps([sys.path, asdict(launch), asdict(settings)]).encode())
        return _wait(children)
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait()


def plan(outer: Launch, count: int) -> list[Launch]:
    node, nodes = (outer.node_rank or 0, outer.num_nodes or 1) if outer.per_node else (0, 1)
    unused = None if outer.per_node else unused_allocation(count, 1, os.environ)
    shared = replace(
        outer,
        launcher=outer.launcher if outer.per_node else "none",
        world_size=nodes * count,
        local_world_size=count,
        most_ranks_per_node=count,
        node_rank=node,
        num_nodes=nodes,
        main_address=outer.main_address or LOOPBACK,
        main_port=outer.main_port if outer.main_port or nodes > 1 else free_port(),
        reason=f"{outer.reason} The doctor started {count} rank{'s' * (count != 1)} on this node.".strip(),
        warnings=(*outer.warnings, unused) if unused else outer.warnings,
    )
    return [replace(shared, rank=node * count + local, local_rank=local) for local in range(count)]


def run_rank(launch: dict[str, object], settings: dict[str, object]) -> None:
    rank.run(Launch(**launch), rank.Settings(**settings), is_spawned=True)  # type: ignore[arg-type]


def _wait(children: list[subprocess.Popen[bytes]]) -> int:
    """A rank exits only after the report, so once one has, wait just briefly for any that are stuck."""
    deadline = None
    while None in (statuses := [child.poll() for child in children]):
        if deadline is None and any(status is not None and status >= 0 for status in statuses):
            deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
        if deadline is not None and time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return max((status for status in statuses if status is not None and status >= 0), default=1)
