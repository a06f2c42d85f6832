"""``distinit topology``: prints a machine's sockets, NUMA nodes, cores and GPUs."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_distinit.placement.machine import Machine


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("topology", help="draw this machine's sockets, NUMA nodes, cores and GPUs")
    add_machine_option(parser)
    parser.add_argument("--json", action="store_true", help="print a machine file")
    parser.set_defaults(run=_run)


def add_machine_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--machine", type=Path, metavar="FILE", help="a file from `distinit topology --json` (default: here)"
    )


def chosen_machine(options: argparse.Namespace) -> tuple["Machine", frozenset[int]]:
    """The machine that the options name, and the CPUs that are allowed on it."""
    from lightning_distinit import session
    from lightning_distinit.placement.discovery import discover
    from lightning_distinit.placement.machine_file import read_machine

    allowed = frozenset() if options.machine else session.current().binding.allowed_cpus()
    machine = read_machine(options.machine) if options.machine else discover(allowed)
    return machine, allowed or machine.cpus


def _run(options: argparse.Namespace) -> None:
    from lightning_distinit.placement.drawing import draw_machine
    from lightning_distinit.placement.machine_file import to_json

    machine, allowed = chosen_machine(options)
    print(to_json(machine) if options.json else draw_machine(machine, allowed))
