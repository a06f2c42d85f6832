"""``distinit plan``: prints which rank would get which cores."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence

from lightning_distinit.cli.topology import add_machine_option, chosen_machine
from lightning_distinit.errors import shorten
from lightning_distinit.ranges import format_ranges, parse_ranges

_MAX_RANKS = 4096
#: The limit on ranks times allowed CPUs. Any rank may get every CPU, so time and output grow with that.
_MAX_SIZE = 1024 * 1024


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("plan", help="draw which rank gets which cores")
    add_machine_option(parser)
    parser.add_argument(
        "--gpus", metavar="2,0,1", help="each local rank's GPU, by its number in the machine (default: all)"
    )
    parser.add_argument("--ranks", type=int, metavar="N", help="plan N ranks that use no GPU")
    parser.add_argument("--cpus", metavar="0-15,32-47", help="the CPUs that the job is allowed")
    parser.add_argument(
        "--affinity", choices=("exclusive", "node"), default="exclusive", help="as the strategy's argument"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from lightning_distinit.placement.advice import advise
    from lightning_distinit.placement.drawing import draw_plan
    from lightning_distinit.placement.planner import RankResources, plan

    machine, allowed = chosen_machine(options)
    if options.cpus is not None:
        allowed = _allowed(options.cpus, machine.cpus)
    gpus = _rank_gpus(options.gpus, options.ranks, [gpu.pci for gpu in machine.gpus])
    _check_size(len(gpus), len(allowed))
    resources = [RankResources(rank, gpu, allowed) for rank, gpu in enumerate(gpus)]
    bindings = plan(machine, resources, options.affinity)
    if options.json:
        ranks = [
            {"local_rank": rank, "gpu": gpu, "cpus": sorted(binding.cpus), "numa": binding.numa}
            for rank, (gpu, binding) in enumerate(zip(gpus, bindings, strict=True))
        ]
        print(json.dumps({"ranks": ranks}))
    else:
        print(draw_plan(machine, resources, bindings))
    for notice in advise(machine, resources, bindings, "none"):
        print(f"Warning: {notice}", file=sys.stderr)


def _check_size(ranks: int, cpus: int) -> None:
    if ranks * cpus > _MAX_SIZE:
        raise ValueError(
            f"{ranks} ranks on {cpus} CPUs are too many to plan. Ask for at most {_MAX_SIZE // cpus} with "
            "--ranks or --gpus, or for fewer CPUs with --cpus."
        )


def _allowed(text: str, existing: frozenset[int]) -> frozenset[int]:
    cpus = parse_ranges(text, "--cpus")
    if not cpus or cpus - existing:
        named = f"CPU {shorten(format_ranges(cpus - existing))}" if cpus else "no CPU"
        raise ValueError(f"--cpus names {named}. Choose among this machine's: {format_ranges(existing)}.")
    return cpus


def _rank_gpus(text: str | None, ranks: int | None, existing: Sequence[str]) -> Sequence[str | None]:
    if ranks is not None and not 1 <= ranks <= _MAX_RANKS:
        raise ValueError(f"--ranks is {shorten(str(ranks))}. Give a number from 1 to {_MAX_RANKS}.")
    if text is None:
        return existing if existing and ranks is None else [None] * (ranks or 1)
    if not existing:
        raise ValueError(f"--gpus is {shorten(text)!r}, but this machine has no GPU. Use --ranks instead.")
    parts = [part.strip() for part in text.split(",")]
    for part in parts:
        if not re.fullmatch("[0-9]{1,9}", part) or int(part) >= len(existing):
            raise ValueError(
                f"--gpus names {shorten(part)!r}, but this machine's GPUs are numbered 0 to "
                f"{len(existing) - 1}. Give one number for each rank, with commas between."
            )
    if len(parts) > _MAX_RANKS:
        raise ValueError(f"--gpus lists {len(parts)} ranks, but at most {_MAX_RANKS} are supported.")
    if ranks not in (None, len(parts)):
        raise ValueError(f"--gpus lists {len(parts)} ranks, but --ranks is {ranks}. Leave out --ranks.")
    return [existing[int(part)] for part in parts]
