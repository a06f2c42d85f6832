"""What tells a fit from the other fits of its job, and stays the same when the job is restarted."""

import hashlib
import json
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from numbers import Real
from pathlib import PurePath
from types import SimpleNamespace

# 2026-12-26, 21:21:14.35, 20261226_2121 and 1798320074 match. So does 13, which has too few digits to count.
_DIGIT_PAIRS = re.compile(r"(?<![0-9.])(?:[0-9]{2})+(?:[-_:T ](?:[0-9]{2})+)*(?:\.[0-9]+)?(?![0-9])")
_DOTTED = re.compile(r"(?<![0-9.])(?:[0-9]{2}){1,2}(?:\.[0-9]{2}){2,}(?![0-9])")  # 2026.12.26 and 21.21.14
_NUMBERS = re.compile(r"[0-9]+(?:[-_:T ./][0-9]+)*")
_TIME = re.compile(
    r"(?<![0-9])(?:[01][0-9]|2[0-3])([-_:.])[0-5][0-9]\1[0-5][0-9](?![0-9])"  # 21-21-14
    r"|^(?=(?:[^0-9]?[0-9]){10})(?:2|(?:[0-9]{2}|[0-9]{6})[^0-9])"  # A date with a time.
    r"|^1[7-9][0-9]{8}"  # Unix time.
)
_FEWEST_DIGITS = 6
_DEEPEST = 8


@dataclass(frozen=True)
class FitIdentity:
    """A fit's command line, ``default_root_dir``, model class and hyperparameters."""

    command: Sequence[str]
    folder: str
    model: str
    settings: Mapping[str, str]
    texts: Sequence[str] = ()
    """What else may tell it from a similar fit, such as its logger's name. It may have a random part."""

    @property
    def key(self) -> str:
        """Equal for two fits that differ only in time stamps."""
        command, folder = [without_stamps(word) for word in self.command], without_stamps(self.folder)
        text = json.dumps([command, folder, self.model, self.settings], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def details(self) -> list[str]:
        """What tells fits with one key apart. A long seed or a date alone counts here, and a time doesn't."""
        texts = (*self.command, self.folder, *self.texts)
        return [_NUMBERS.sub(lambda match: "*" if _TIME.search(match[0]) else match[0], one) for one in texts]


def without_stamps(text: str) -> str:
    """``text`` with a ``*`` for each date and time of day. Shorter numbers, such as a trial's, stay."""

    def mask(match: re.Match[str]) -> str:
        whole_part = match[0].partition(".")[0]
        return "*" if sum(map(str.isdigit, whole_part)) >= _FEWEST_DIGITS else match[0]

    return _DIGIT_PAIRS.sub(mask, _DOTTED.sub("*", text))


def settings_of(hyperparameters: object, mask: Callable[[str], str] = without_stamps) -> dict[str, str]:
    """The numbers and texts among hyperparameters, by dotted names. Other objects have no stable form."""
    return dict(_leaves((), hyperparameters, mask))


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{name} was {before[name]} and is {now[name]}"
        for name in now
        if before.get(name, now[name]) != now[name]
    ]


def _leaves(names: tuple[str, ...], value: object, mask: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {one.name: getattr(value, one.name, None) for one in fields(value)}
    if isinstance(value, str | PurePath):
        yield ".".join(names), mask(str(value))
    elif isinstance(value, Real | Enum | None):
        yield ".".join(names), str(value)
    elif isinstance(value, Mapping | Sequence) and len(names) < _DEEPEST:
        if isinstance(value, Sequence) and len(value) > 100:  # This is data, and not a setting.
            return
        for name in value if isinstance(value, Mapping) else range(len(value)):
            try:
                item = value[name]
            except Exception:  # OmegaConf raises for a value that is missing or can't be resolved.
                continue
            yield from _leaves((*names, str(name)), item, mask)
