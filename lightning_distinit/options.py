"""The settings that every front end shares. Each may arrive as text, from a YAML file or a command line."""

import os
import re
import signal
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeAlias

from lightning_distinit.errors import shorten
from lightning_distinit.gpu.l2 import SIZES
from lightning_distinit.integers import as_integer
from lightning_distinit.launch import Launch
from lightning_distinit.placement.affinity import Affinity, check_affinity

#: The type of an argument that is a length of time. LightningCLI accepts only what this names.
Duration: TypeAlias = timedelta | float | str
ConsistencyChecks: TypeAlias = bool | Literal["error"]

# H:MM:SS, after any days as Python ("1 day, ") or Slurm ("1-") writes them.
_CLOCK = re.compile(r"(?:(\d+)(?: days?, |-))?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_TRAINERS_OPTIONS = ("preemption_checkpoint", "exact_resume")
GUARDS_OPTIONS = ("stall_timeout", "preemption_checkpoint", "report_file")
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


@dataclass(frozen=True)
class Options:
    """The options of a strategy, ``init()`` or ``setup()``. ``parse`` makes them from a user's values."""

    affinity: Affinity = "exclusive"
    l2_fetch_granularity: int | str | None = "auto"
    configure_logging: bool = True
    failure_guard: bool = True
    stall_timeout: timedelta | None = None
    preemption_checkpoint: str | Path | None = None
    exact_resume: bool = True
    report_file: Path | None = None
    consistency_checks: ConsistencyChecks = True

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Raises a ``ValueError`` that names the option, if a value is wrong."""
        parsers: dict[str, Callable[[str, object], Any]] = {
            "affinity": _parse_affinity,
            "l2_fetch_granularity": _parse_l2_size,
            "configure_logging": parse_switch,
            "failure_guard": parse_switch,
            "stall_timeout": _parse_optional_duration,
            "preemption_checkpoint": _parse_checkpoint_path,
            "exact_resume": parse_switch,
            "report_file": _parse_report_path,
            "consistency_checks": _parse_checks,
        }
        options = cls(**{name: parsers[name](name, value) for name, value in given.items()})
        for name in GUARDS_OPTIONS:
            if getattr(options, name) is not None and not options.failure_guard:
                raise ValueError(f"{name}={given[name]!r} needs the guard. Leave out failure_guard=False.")
        return options

    @classmethod
    def without_trainer(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            hint = did_you_mean(name, [*names, "timeout", "seed", "launcher"])
            usable = ", ".join(one for one in names if one not in _TRAINERS_OPTIONS)
            raise TypeError(f"{name}={given[name]!r} is not an option. The options are {usable}.{hint}")
        options = cls.parse(**given)
        options.check_without_trainer()
        return options

    def under(self, launch: Launch) -> "Options":
        """Without the guard where the launcher kills healthy ranks, which it would take for a failure."""
        needs_guard = any(getattr(self, name) is not None for name in GUARDS_OPTIONS)
        return replace(self, failure_guard=False) if launch.is_supervised and not needs_guard else self

    def check_without_trainer(self) -> None:
        if self.preemption_checkpoint is not None:
            raise ValueError(
                f"preemption_checkpoint={self.preemption_checkpoint!r} needs a Trainer, which knows what to"
                " save and where a step ends. Leave it out, and call end_step(on_stop=save) after each step."
            )


def did_you_mean(name: str, ours: Collection[str]) -> str:
    """A sentence to add to an error if ``name`` is nearly one of ``ours``, and otherwise nothing."""
    nearest = get_close_matches(name.lower(), ours, n=1, cutoff=0.8)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def parse_duration(name: str, value: object) -> timedelta:
    """The argument ``name`` as a positive length of time: a ``timedelta``, seconds, or ``"H:MM:SS"``."""
    duration = value
    with suppress(ValueError, OverflowError):
        if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
            days, hours, minutes, seconds = map(float, clock.groups("0"))
            duration = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        elif isinstance(value, str | Real) and not isinstance(value, bool):
            duration = timedelta(seconds=float(value))
    if isinstance(duration, timedelta) and duration > timedelta(0):
        return duration
    raise ValueError(
        f"{name}={shorten(repr(value))} is not a length of time. Use seconds above 0, 'H:MM:SS' or a"
        " timedelta, such as 600 or '0:10:00'."
    )


def parse_switch(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"{name}={shorten(repr(value))} is not a switch. Use True or False.")
    return word in _TRUE


def parse_signal(name: str, value: object) -> int:
    """A signal that a process can handle, from its number or its name, with or without ``SIG``."""
    number, word = as_integer(value), str(value).strip().upper().removeprefix("SIG")
    if isinstance(value, str):
        number = int(word) if word.isdecimal() else signal.Signals.__members__.get(f"SIG{word}")
    for one in signal.valid_signals():
        if one == number and getattr(one, "name", "") not in ("SIGKILL", "SIGSTOP"):
            return one
    raise ValueError(
        f"{name}={shorten(repr(value))} is not a signal that a process can handle. Use a name or a number,"
        " such as 'SIGUSR2'."
    )


def is_none(value: object) -> bool:
    """YAML reads ``None`` as text, and a command line has nothing but text."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def _parse_affinity(name: str, value: object) -> Affinity:
    return None if is_none(value) else check_affinity(value)


def _parse_l2_size(name: str, value: object) -> int | str | None:
    if is_none(value):
        return None
    for choice in ("auto", *SIZES):
        if str(value) == str(choice):
            return choice
    raise ValueError(f"{name}={shorten(repr(value))} is not a choice. Use 'auto', 32, 64, 128 or None.")


def _parse_checks(name: str, value: object) -> ConsistencyChecks:
    word = str(value).strip().lower()
    if word not in (*_TRUE, *_FALSE, "error"):
        raise ValueError(f"{name}={shorten(repr(value))} is not a choice. Use True, False or 'error'.")
    return "error" if word == "error" else word in _TRUE


def _parse_optional_duration(name: str, value: object) -> timedelta | None:
    return None if is_none(value) else parse_duration(name, value)


def _parse_checkpoint_path(name: str, value: object) -> str | Path | None:
    if is_none(value):
        return None
    if isinstance(value, str | os.PathLike) and (text := os.fsdecode(value)) and not text.endswith("/"):
        text = os.path.expanduser(text)  # noqa: PTH111  # A Path would turn s3:// into s3:/.
        if not (text.strip().lower() in ("true", "false") or _is_other_folder(Path(text))):
            return Path(text) if isinstance(value, Path) else text
    raise ValueError(f"{name}={value!r} is not a file's path. Use 'run/last.ckpt', say.")


def _parse_report_path(name: str, value: object) -> Path | None:
    """The path is made absolute, as the script may change its folder before anything is written."""
    if is_none(value):
        return None
    text = os.fsdecode(value).strip() if isinstance(value, str | os.PathLike) else ""
    is_name = text.lower() not in ("", "true", "false") and not text.endswith("/") and "\0" not in text
    if is_name and "://" not in text:
        with suppress(OSError, RuntimeError):  # RuntimeError: "~name" is no user.
            if not (path := Path(text).expanduser().absolute()).is_dir():
                return path
    raise ValueError(f"{name}={value!r} is not the path of a local file. Use 'run/outcome.json', say.")


def _is_other_folder(path: Path) -> bool:
    """A sharded checkpoint is a folder too, even one that a kill has left unfinished."""
    return (
        path.is_dir()
        and path.suffix != ".ckpt"
        and not any((path / n).exists() for n in ("meta.pt", "latest"))
    )
