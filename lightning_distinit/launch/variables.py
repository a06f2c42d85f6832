"""Reads environment variables with validation, and tracks which were used for ``distinit env``."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lightning_distinit.errors import LaunchError, shorten

_DEFAULT_FIX = "Unset it and let the launcher set it, or choose another launcher with DISTINIT_LAUNCHER."
_HOST = re.compile(r"[\w.-]{1,253}|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f.:]*(%[\w.-]+)?")


def is_host(text: object) -> bool:
    """Whether this is one host name or address, with no port."""
    return isinstance(text, str) and _HOST.fullmatch(text) is not None


class Variables:
    """Reads and validates an environment's variables. A blank variable counts as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.used: dict[str, str] = {}

    def untracked(self) -> "Variables":
        """The same environment, for reads that don't count among those that decided the launch."""
        return Variables(self._environ)

    def peek(self, name: str) -> str | None:
        """Look at a variable without counting it among those that decided the launch."""
        return self._environ.get(name, "").strip() or None

    def has(self, *names: str) -> bool:
        return all(self.peek(name) is not None for name in names)

    def is_blank(self, name: str) -> bool:
        """Whether the variable is set but empty, as after ``export RANK=$UNSET``."""
        return name in self._environ and not self.has(name)

    def is_at_least(self, name: str, least: int) -> bool:
        """Whether the variable is a whole number of at least this size. Any other value is no error."""
        value = self.peek(name) or ""
        return re.fullmatch(r"[0-9]{1,18}", value) is not None and int(value) >= least

    def text(self, name: str) -> str | None:
        value = self.peek(name)
        if value is not None:
            self.used[name] = value
        return value

    def number(self, name: str, low: int = 0, high: int | None = None, fix: str = _DEFAULT_FIX) -> int | None:
        value = self.text(name)
        if value is None:
            return None
        number = int(value) if re.fullmatch(r"[0-9]{1,18}", value) else -1
        if number < low or (high is not None and number > high):
            bounds = f"of {low} or more" if high is None else f"from {low} to {high}"
            raise self.error(name, f"is not a whole number {bounds}", fix)
        return number

    def required(self, name: str, low: int = 0) -> int:
        self.required_text(name)
        return self.number(name, low) or 0

    def required_text(self, name: str) -> str:
        value = self.text(name)
        if value is None:
            raise LaunchError(
                f"{name} is not set, so this process's place in the job is unknown. Pass the launcher's"
                " variables on to the process, or choose another launcher with DISTINIT_LAUNCHER."
            )
        return value

    def host(self, name: str) -> str | None:
        value = self.text(name)
        if value is not None and not is_host(value):
            fix = "Set it to rank 0's host alone, with no port, or unset it."
            raise self.error(name, "is not one host name or address", fix)
        return value

    def port(self, name: str) -> int | None:
        return self.number(name, 1, 65_535, fix="Set it to a free port, or unset it.")

    def json(self, name: str) -> Any:
        value = self.required_text(name)
        self.used[name] = shorten(value)  # It may go on to the job's whole configuration.
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise self.error(name, "is not JSON") from None

    def check_below(self, name: str, limit: str, *, or_equal: bool = False) -> None:
        """Refuse a rank that is outside its size. Either variable may be unset."""
        value, bound = self.number(name), self.number(limit)
        if value is not None and bound is not None and value >= bound + or_equal:
            relation = "is more than" if or_equal else "is not below"
            raise self.error(name, f"{relation} {limit}={bound}", "Correct or unset one of them.")

    def error(self, name: str, problem: str, fix: str = _DEFAULT_FIX) -> LaunchError:
        return LaunchError(f"{name}={shorten(self._environ.get(name, ''))!r} {problem}. {fix}")
