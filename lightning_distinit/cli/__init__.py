"""The ``distinit`` command. Each subcommand is a module with a ``register`` function."""

import argparse
import sys
from collections.abc import Sequence

from lightning_distinit import __version__
from lightning_distinit.cli import doctor, env, plan, topology

_COMMANDS = (env, topology, plan, doctor)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="distinit", description="Show how a job would start here.")
    parser.add_argument("--version", action="version", version=f"lightning-distinit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands.add_parser)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except ValueError as error:  # Bad input, and the message says what to change.
        print(f"distinit: {error}", file=sys.stderr)
        return 2
    return 0
