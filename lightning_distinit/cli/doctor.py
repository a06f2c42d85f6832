"""``distinit doctor``: checks whether a job would train on this allocation."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from lightning_distinit.errors import LaunchError, shorten

_MAX_RANKS = 256
_MAX_TIMEOUT = 86_400


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "doctor",
        help="start as a job would, measure, and say whether it would train",
        description="Put it where your script would go: srun distinit doctor, mpirun distinit doctor.",
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="with no launcher, start N ranks (default: one for each GPU)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for all ranks to join, and for each later step (default: 60)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page, with plots")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from lightning_distinit.doctor import rank, spawn
    from lightning_distinit.doctor.probes import slurm_job
    from lightning_distinit.launch import current_launch

    if slurm_job.own_job():  # In a short job the requeue signal comes at once, and the report must say so.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _check_numbers(options.ranks, options.timeout)
    settings = rank.Settings(options.timeout, options.json, options.html)
    try:
        launch = current_launch()
    except LaunchError as error:
        sys.exit(rank.report_launch_error(error, settings))
    if launch.is_external and launch.world_size > 1:
        if options.ranks is not None:
            raise ValueError(
                f"--ranks is {options.ranks}, but {launch.launcher} has started {launch.world_size} ranks"
                " already. Leave out --ranks."
            )
        rank.run(launch, settings)
    if not launch.is_external and not launch.per_node:
        _check_not_by_hand(dict(launch.variables))
    if options.html is not None and not launch.node_rank:  # Under a launcher, only one node needs the folder.
        _check_html_path(options.html)
    count = options.ranks or (1 if launch.is_external else spawn.default_count())
    if count == 1 and not launch.per_node:
        rank.run(launch, settings)
    sys.exit(spawn.run(count, settings))


def _check_numbers(ranks: int | None, timeout: float) -> None:
    if ranks is not None and not 1 <= ranks <= _MAX_RANKS:
        raise ValueError(f"--ranks is {shorten(str(ranks))}. Give a number from 1 to {_MAX_RANKS}.")
    if not 1 <= timeout <= _MAX_TIMEOUT:
        raise ValueError(f"--timeout is {timeout:g}. Give seconds from 1 to {_MAX_TIMEOUT}.")


def _check_not_by_hand(variables: dict[str, str]) -> None:
    """Refuse nodes that are started by hand, because each would check only itself and pass."""
    name = "GROUP_RANK" if "GROUP_RANK" in variables else "NODE_RANK"
    node = variables.get(name)
    has_peers = "MASTER_ADDR" in variables and os.environ.get("WORLD_SIZE") != "1"
    if node is not None and (int(node) or has_peers):
        raise ValueError(
            f"{name}={node} shows that each node is started by hand, and only a Trainer's num_nodes says"
            " how many there are. Unset it to check this node alone, or run this on each of N nodes: torchrun"
            f" --nnodes=N --nproc-per-node=gpu --node-rank=${name} --master-addr=$MASTER_ADDR"
            " --master-port=$MASTER_PORT --no-python distinit doctor"
        )


def _check_html_path(name: str) -> None:
    path = Path(name)
    try:
        is_writable = not path.is_dir() and path.parent.is_dir()
        is_writable = is_writable and os.access(path if path.exists() else path.parent, os.W_OK)
    except OSError:
        is_writable = False
    if not is_writable:
        raise ValueError(
            f"--html is {shorten(name)!r}, which can't be written. Name a file in a folder of yours."
        )
