"""The settings that every front end shares."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning_distinit.gpu.l2 import SIZES
from lightning_distinit.launch import Launch
from lightning_distinit.placement.affinity import Affinity, check_affinity


@dataclass(frozen=True)
class Options:
    """The options of a strategy, ``init()`` or ``setup()``, checked when they are given."""

    affinity: Affinity = "exclusive"
    l2_fetch_granularity: int | str | None = "auto"
    configure_logging: bool = True
    failure_guard: bool = True
    stall_timeout: timedelta | None = None
    preemption_checkpoint: str | Path | None = None

    @classmethod
    def without_trainer(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            raise TypeError(
                f"{name}={given[name]!r} is not an option. The options are {', '.join(names[:-1])}."
            )
        options = cls(**given)
        options.check_without_trainer()
        return options

    def under(self, launch: Launch) -> "Options":
        """Without the guard where the launcher kills healthy ranks, which it would take for a failure."""
        needs_guard = self.stall_timeout is not None or self.preemption_checkpoint is not None
        return replace(self, failure_guard=False) if launch.is_supervised and not needs_guard else self

    def check_without_trainer(self) -> None:
        if self.preemption_checkpoint is not None:
            raise ValueError(
                f"preemption_checkpoint={self.preemption_checkpoint!r} needs a Trainer, which knows what to"
                " save and where a step ends. Leave it out, and save from a SIGTERM handler of your own."
            )

    def __post_init__(self) -> None:
        object.__setattr__(self, "affinity", check_affinity(self.affinity))
        size = self.l2_fetch_granularity
        if size not in (None, "auto") and (type(size) is not int or size not in SIZES):
            raise ValueError(
                f"l2_fetch_granularity={size!r} is not a choice. Use 'auto', 32, 64, 128 or None."
            )
        for name in ("configure_logging", "failure_guard"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name}={getattr(self, name)!r} is not a switch. Use True or False.")
        timeout, path = self.stall_timeout, self.preemption_checkpoint
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ValueError(
                f"stall_timeout={timeout!r} is not a length of time. Use timedelta(minutes=10), say."
            )
        is_path = isinstance(path, str | os.PathLike) and os.fspath(path)
        if path is not None and (not is_path or str(path).endswith("/") or _is_other_folder(Path(path))):
            raise ValueError(
                f"preemption_checkpoint={path!r} is not a file's path. Use 'run/last.ckpt', say."
            )
        for name in ("stall_timeout", "preemption_checkpoint"):
            if getattr(self, name) is not None and not self.failure_guard:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} needs the guard. Leave out failure_guard=False."
                )


def _is_other_folder(path: Path) -> bool:
    """A sharded checkpoint is a folder too, even one that a kill has left unfinished."""
    return (
        path.is_dir()
        and path.suffix != ".ckpt"
        and not any((path / n).exists() for n in ("meta.pt", "latest"))
    )
