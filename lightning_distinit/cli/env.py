"""``distinit env``: prints the launch that this process is part of."""

import argparse
import json
import os
from collections.abc import Callable

from lightning_distinit.errors import shorten

_FIELDS = (
    "launcher",
    "rank",
    "world_size",
    "local_rank",
    "local_world_size",
    "node_rank",
    "num_nodes",
    "main_address",
    "main_port",
)


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("env", help="show the launch and the variables that decided it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from lightning_distinit.launch import current_launch

    launch = current_launch()
    fields = {name: getattr(launch, name) for name in _FIELDS}
    if options.json:
        extras = {"reason": launch.reason, "variables": dict(launch.variables), "warnings": launch.warnings}
        text = json.dumps({**fields, **extras, "ignored": launch.ignored})
    else:
        unknown = "(assigned at the rendezvous)"
        lines = [f"{name:<18}{unknown if value is None else value}" for name, value in fields.items()]
        lines += ["", launch.reason]
        lines += [f"  {name}={shorten(value)}" for name, value in launch.variables]
        if launch.ignored:
            lines.append(f"Ignored, as they come from an outer launch: {', '.join(launch.ignored)}")
        lines += [f"Warning: {warning}" for warning in launch.warnings]
        text = "\n".join(lines)
    # A single write keeps several ranks' output from interleaving.
    os.write(1, f"{text}\n".encode(errors="backslashreplace"))
