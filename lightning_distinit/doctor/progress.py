"""Shows rank 0's current stage on stderr."""

import os
import sys
from collections.abc import Sequence

from lightning_distinit.doctor.records import STAGES, Record

_SECONDS_UNTIL_LONG = 5.0
_ACTIVITIES = STAGES | {"meet": "joining the rendezvous"}


class Progress:
    """Redraws one line on a terminal. Elsewhere it prints a line for each stage that takes long."""

    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled, self._is_terminal = is_enabled, os.isatty(2)
        self._shown = ""

    def show(self, records: Sequence[Record], seconds: float) -> None:
        if not self._is_enabled:
            return
        own = records[0]
        line = f"distinit doctor: {_ACTIVITIES[own.stage]}"
        if self._is_terminal:
            if own.stage == "meet":
                line += f", {sum(record.has_arrived for record in records)} of {own.world_size} joined"
            self._draw(line + f" ({seconds:.0f} s)" * (seconds >= 1))
        elif seconds > _SECONDS_UNTIL_LONG and line != self._shown:
            self._shown = line
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_terminal and self._shown:
            self._draw("")

    def _draw(self, line: str) -> None:
        if line != self._shown:
            print(f"\r{line.ljust(len(self._shown))}\r{line}", end="", file=sys.stderr, flush=True)
            self._shown = line
