"""Sets torch's standard variables for other libraries, and records in ``DISTINIT_EXPORTED`` which we set.

Without the record, a later Trainer or a child process would take our ``RANK`` for torchrun's and our
``MASTER_PORT`` for the user's. The record is a variable too, so every process that inherits them has it.
"""

import json
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

NOTE = "DISTINIT_EXPORTED"
# If one of these has changed since our export, another launcher has started new ranks.
_SET_BY_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")


class _Exports(NamedTuple):
    """The content of ``DISTINIT_EXPORTED``: the exporting process, its values, and the earlier values."""

    owner: str
    ours: dict[str, str | None]
    before: dict[str, str | None]


def export(environ: MutableMapping[str, str], values: Mapping[str, object], owner: str) -> None:
    """Set the variables whose value isn't ``None``. ``owner`` names this process."""
    record = _read(environ)
    ours = {name: value for name, value in record.ours.items() if environ.get(name) == value}
    if is_relaunched(environ):
        # Lightning's launcher only adds LOCAL_RANK to what we prepared for it. Others set RANK themselves.
        is_lightnings = "RANK" not in environ or (
            record.ours.get("LOCAL_RANK") is None and _changed(environ) == ["LOCAL_RANK"]
        )
        ours = {**ours, "LOCAL_RANK": environ.get("LOCAL_RANK")} if is_lightnings else {}
    before = {name: record.before.get(name) for name in ours}
    for name in (*values, *_SET_BY_LAUNCHERS):
        before.setdefault(name, environ.get(name))
        if values.get(name) is not None:
            environ[name] = str(values[name])
        ours[name] = environ.get(name)
    environ[NOTE] = json.dumps([owner, ours, before], separators=(",", ":"))


def retract(environ: MutableMapping[str, str]) -> None:
    """Restore the values from before our export, except for variables that were changed afterwards."""
    if is_relaunched(environ):
        return
    record = _read(environ)
    environ.pop(NOTE, None)
    for name, value in record.ours.items():
        if environ.get(name) == value:
            if (earlier := record.before.get(name)) is None:
                environ.pop(name, None)
            else:
                environ[name] = earlier


def is_relaunched(environ: Mapping[str, str]) -> bool:
    """Whether another launcher has started ranks since our export, and overwritten its variables."""
    return has_exports(environ) and bool(_changed(environ))


def has_exports(environ: Mapping[str, str]) -> bool:
    return bool(_read(environ).ours)


def owner_of(environ: Mapping[str, str]) -> str:
    return _read(environ).owner


def is_exported(environ: Mapping[str, str], name: str) -> bool:
    """Whether the variable's value is ours, and not the user's or a launcher's."""
    record = _read(environ)
    return name in environ and record.ours.get(name) == environ[name] != record.before.get(name)


def _changed(environ: Mapping[str, str]) -> list[str]:
    ours = _read(environ).ours
    return [name for name in _SET_BY_LAUNCHERS if environ.get(name) not in (None, ours.get(name))]


def _read(environ: Mapping[str, str]) -> _Exports:
    try:
        record = _Exports(*json.loads(environ.get(NOTE, "")))
        if all(isinstance(value, str | None) for value in (*record.ours.values(), *record.before.values())):
            return record
    except (ValueError, TypeError, AttributeError):
        pass
    return _Exports("", {}, {})
