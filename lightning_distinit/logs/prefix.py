"""The mark that a rank's log messages begin with."""

from dataclasses import dataclass


@dataclass
class RankPrefix:
    """The rank on whose behalf this process logs. While it is 0, messages are left alone."""

    rank: int = 0

    def add_to(self, message: str) -> str:
        """A message that one logging library forwards to the other comes here twice, and is marked once."""
        mark = f"[rank {self.rank}] "
        return message if mark in message else mark + message
