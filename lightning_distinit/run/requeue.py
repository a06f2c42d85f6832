"""Where a requeued job's checkpoint goes, and which checkpoint the job resumes from."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

from lightning_distinit.run import slurm
from lightning_distinit.session import Session

_log = logging.getLogger("lightning_distinit")


class Requeue:
    """For one fit. The file is named for the job, and for which of the script's fits this is."""

    def __init__(self, session: Session, job: str, folder: str) -> None:
        self._job, self._is_resuming = job, False
        session.fit_counts[folder] += 1
        # Not hpc_ckpt_*, from which Lightning would resume any other job in that folder.
        name = f"slurm-{job}-fit{session.fit_counts[folder]}.ckpt"
        self.path = os.path.join(folder, name)  # noqa: PTH118  # The folder may be a URL.

    def choose(self, requested: str | Path | None, step_of: Callable[[str | Path], int]) -> str | Path | None:
        """This job's own checkpoint, unless the one that the script asks for is further on."""
        own = url_to_fs(self.path)[0]
        if not slurm.was_requeued() or not own.exists(self.path):
            return requested
        if requested and (other := url_to_fs(str(requested))[0]).exists(requested):
            is_newer = other.modified(requested) > own.modified(self.path)
            if is_newer and step_of(requested) > step_of(self.path):
                return requested
        self._is_resuming = True
        return self.path

    def warn_of_changes(self, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Compare hyperparameters: a sweep that has moved on would resume from another trial."""
        numbers = [name for name, value in now.items() if isinstance(value, int | float) and name in before]
        changes = [
            f"{name} was {before[name]} and is {now[name]}" for name in numbers if before[name] != now[name]
        ]
        if changes and self._is_resuming:
            _log.warning(
                "lightning-distinit: The requeued job resumes from %s, but %s. If this is another trial, give"
                " each its own default_root_dir.",
                self.path,
                ", ".join(changes),
            )

    def submit(self) -> None:
        if problem := slurm.requeue(self._job):
            _log.warning(
                "lightning-distinit: Job %s was not requeued (%s). To go on, pass ckpt_path=%r to fit.",
                self._job,
                problem,
                self.path,
            )
