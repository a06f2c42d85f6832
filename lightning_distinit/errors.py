"""The error that users see, and what keeps a message short."""

from collections.abc import Sequence


class LaunchError(ValueError):
    """The job can't be right as it was started. The message says what was found and what to change."""


def shorten(value: str, limit: int = 80) -> str:
    """A user's value, cut to a length that fits in a message."""
    return value if len(value) <= limit else f"{value[: limit - 3]}..."


def few(items: Sequence[str], most: int = 3, sep: str = ", ") -> str:
    """Join the first ``most`` items, and say how many more there are."""
    return sep.join(items[:most]) + (f"{sep}and {len(items) - most} more" if len(items) > most else "")
