"""What tells a fit from the other fits of its job, and stays the same when the job is restarted."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath

# 2026-12-26, 21:21:14.35, 20261226_2121 and 1798320074 match. So does 13, which has too few digits to count.
_DIGIT_PAIRS = re.compile(r"(?<![0-9.])(?:[0-9]{2})+(?:[-_:T ](?:[0-9]{2})+)*(?:\.[0-9]+)?(?![0-9])")
_FEWEST_DIGITS = 6
_DEEPEST = 8


@dataclass(frozen=True)
class FitIdentity:
    """A fit's command line, ``default_root_dir``, model class and hyperparameters."""

    command: Sequence[str]
    folder: str
    model: str
    settings: Mapping[str, str]

    @property
    def key(self) -> str:
        """Equal for two fits that differ only in time stamps."""
        command, folder = [without_stamps(word) for word in self.command], without_stamps(self.folder)
        text = json.dumps(asdict(self) | {"command": command, "folder": folder}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def without_stamps(text: str) -> str:
    """``text`` with a ``*`` for each date and time of day. Shorter numbers, such as a trial's, stay."""

    def mask(match: re.Match[str]) -> str:
        whole_part = match[0].partition(".")[0]
        return "*" if sum(map(str.isdigit, whole_part)) >= _FEWEST_DIGITS else match[0]

    return _DIGIT_PAIRS.sub(mask, text)


def settings_of(hyperparameters: object) -> dict[str, str]:
    """The numbers and texts among hyperparameters, by dotted names. Other objects have no stable form."""
    return dict(_leaves((), hyperparameters))


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{name} was {before[name]} and is {now[name]}"
        for name in now
        if before.get(name, now[name]) != now[name]
    ]


def _leaves(names: tuple[str, ...], value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, str | PurePath):
        yield ".".join(names), without_stamps(str(value))
    elif isinstance(value, int | float | None):
        yield ".".join(names), str(value)
    elif isinstance(value, Mapping | Sequence) and len(names) < _DEEPEST:
        if isinstance(value, Sequence) and len(value) > 100:  # This is data, and not a setting.
            return
        for name in value if isinstance(value, Mapping) else range(len(value)):
            try:
                item = value[name]
            except Exception:  # OmegaConf raises for a value that is missing or can't be resolved.
                continue
            yield from _leaves((*names, str(name)), item)
