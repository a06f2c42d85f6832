"""Where a requeued job's checkpoint goes, and which checkpoint the restarted job resumes from."""

import logging
import os
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, zip_longest
from pathlib import Path

from lightning_distinit.run import paths, slurm
from lightning_distinit.run.fit_identity import FitIdentity
from lightning_distinit.run.job_record import FitRecord, JobRecord
from lightning_distinit.session import Session

_log = logging.getLogger("lightning_distinit")


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says of itself."""

    step: int = 0
    fit: str | None = None
    """The ``Requeue.fit`` that wrote it, or ``None`` if the file can't be read."""


class Requeue:
    """For one fit. Every rank has one, but only rank 0 calls ``begin``, and so keeps the job's record."""

    def __init__(self, session: Session, job: str, folder: str) -> None:
        self._session, self._job, self._folder = session, job, folder
        session.fit_counts[folder] += 1
        self._number, self._label = session.fit_counts[folder], job
        self._record = JobRecord(job)
        self._own: FitRecord | None = None
        self._others: list[FitRecord] = []
        self._may_resume = False
        self._doubt: str | None = None
        self.path = self._path(self._number)
        self.fit: str | None = None
        """Names this fit of this job, in every attempt."""
        self.has_run_before = False
        """In an earlier attempt, an earlier step or a try that failed."""
        self.hand_over: Callable[[], None] | None = None
        """Requeues the job in place of ``scontrol``."""

    def begin(self, identity: FitIdentity, *, is_resume_asked: bool = False) -> None:
        """Find this fit in the job's record, or add it. ``is_resume_asked``: even within one attempt."""
        fits, attempt, details = self._record.read(), slurm.restart_count(), identity.details
        alike = [fit for name, fit in fits.items() if name.startswith(identity.key)]
        own = _earlier_run(alike, details, attempt, is_resume_asked=is_resume_asked)
        self._others, self.has_run_before = [fit for fit in fits.values() if fit is not own], own is not None
        is_restart = attempt > 0 and (own is None or own.attempt != attempt or own.is_requeued)
        self._may_resume = is_restart or (is_resume_asked and own is not None)
        if own is None:
            # Steps that start together may count the same number.
            name = f"{identity.key}-{len(alike) + 1:05}-{zlib.crc32(ascii(details).encode()):08x}"
            own = FitRecord(name, identity.model, self._free_path(identity, attempt), attempt, details)
        elif not self._may_resume:
            own.checkpoints = {}
        self._doubt = _doubt(own, details, alike)
        if self.has_run_before and not self._doubt:
            self._doubt = _may_be_next_trial(own, self._others, attempt)
        own.attempt, own.is_finished, own.is_requeued = attempt, False, is_restart
        own.details, own.process = details, _process()
        self._own, self.path, self.fit = own, own.path, f"{self._job}/{own.name}"
        self._write()

    def choose(self, requested: str | Path | None, read: Callable[[str | Path], Saved]) -> str | None:
        """This fit's newest checkpoint, unless the one that the script asks for is newer and further on."""
        own = self._newest(read) if self._may_resume else None
        if not own and not requested:
            self._warn_of_fresh_start()
        if own and requested and paths.exists(requested):
            is_newer = paths.modified(requested) > paths.modified(own)
            if is_newer and read(requested).step > read(own).step:
                return None
        if own and self._doubt:
            self._session.warn_once(
                f"This fit resumes from {own}, {self._doubt}. In a sweep, give each trial a default_root_dir"
                " of its own, such as trial_1.",
                key="similar fits",
            )
        return own

    def add_checkpoint(self, path: str | Path, step: int) -> None:
        """Call before the file is written, so that a kill can't leave a checkpoint that is not listed."""
        if self._own:
            self._own.add_checkpoint(paths.absolute(path), step)
            self._write()

    def finish(self, step: int) -> None:
        """A restarted job runs this fit again. It must then take a step, or it would have no metrics."""
        if own := self._own:
            own.is_finished = True
            own.checkpoints = {path: at for path, at in own.checkpoints.items() if at < step}
            self._write()

    def submit(self) -> None:
        if self._own:
            self._own.is_requeued = True
            self._write()
        if self.hand_over:
            self.hand_over()
        elif problem := slurm.requeue(self._job):
            _log.warning(
                "lightning-distinit: Job %s was not requeued (%s). To go on, pass ckpt_path=%r to fit.",
                self._job,
                problem,
                self.path,
            )

    def _path(self, number: int) -> str:
        # Not hpc_ckpt_*, from which Lightning would resume any other job in that folder.
        name = f"slurm-{self._label}-fit{number}.ckpt"
        return paths.absolute(os.path.join(self._folder, name))  # noqa: PTH118  # The folder may be a URL.

    def _free_path(self, identity: FitIdentity, attempt: int) -> str:
        """A file of no other fit, except one that was interrupted in this very place and may have changed."""
        self._label = slurm.display_name(self._job)
        usual = self._path(self._number)
        taken = {
            fit.path
            for fit in self._others
            if fit.is_finished or fit.attempt == attempt or (fit.path, fit.model) != (usual, identity.model)
        }
        return next(path for number in count(self._number) if (path := self._path(number)) not in taken)

    def _newest(self, read: Callable[[str | Path], Saved]) -> str | None:
        """Another job may have overwritten a ``last.ckpt``. No other job writes to ``self.path``."""
        listed = reversed(self._own.checkpoints) if self._own else ()
        for path in filter(paths.exists, (*listed, self.path)):
            if path == self.path or read(path).fit in (self.fit, None):
                return path
        return None

    def _warn_of_fresh_start(self) -> None:
        """Not for a fit that follows one which has resumed: the job had not come this far."""
        attempt = slurm.restart_count()
        if any(fit.attempt == attempt and fit.is_finished and fit.is_requeued for fit in self._others):
            return
        if not slurm.was_requeued(self._job):
            return
        text = f"Job {self._job} was restarted, but this fit has no checkpoint, and starts from step 0."
        unfinished = (path for fit in self._others if not fit.is_finished for path in fit.checkpoints)
        if found := [path for path in unfinished if paths.exists(path)]:
            text += (
                f" {found[-1]} is from a fit with another command line, default_root_dir, model or"
                " hyperparameters. If that is this fit, make them the same in every attempt."
            )
        self._session.warn_once(text)

    def _write(self) -> None:
        try:
            if self._own:
                self._record.write(self._own)
        except OSError as error:
            self._session.warn_once(
                f"The job's checkpoints can't be listed in {self._record.folder} ({error.strerror}). If the"
                f" job is restarted, it finds only {self.path}, and only with the same default_root_dir."
                " Submit it from a folder to which its nodes can write.",
                key="job record",
            )


def _earlier_run(
    alike: list[FitRecord], details: list[str], attempt: int, *, is_resume_asked: bool
) -> FitRecord | None:
    """Which of the fits with one key this is. Equal fits go by their order, and a failed one is retried.

    Other details may only mean that a folder has a random name, or that the day has changed. But if a similar
    fit has finished, the job is a sweep, and if one is from this attempt, it may be a step that still runs.
    """
    left = [fit for fit in alike if not (fit.is_finished and fit.attempt == attempt)]
    if same := [fit for fit in left if fit.details == details]:
        return same[0]
    if any(fit.is_finished for fit in alike):
        return None
    ended = [fit for fit in left if fit.attempt != attempt or fit.process == _process() or is_resume_asked]
    return ended[-1] if ended else None


def _doubt(own: FitRecord, details: list[str], alike: list[FitRecord]) -> str | None:
    """Why the checkpoints of ``own`` may be another fit's."""
    if own.details != details:
        pairs = zip_longest(own.details, details, fillvalue="")
        before, now = next(((one, other) for one, other in pairs if one != other), ("", ""))
        return f"which is from a fit that had {before!r} where this one has {now!r}"
    if any(fit is not own and fit.details == details for fit in alike):
        return "but only their order tells the job's fits apart, so the script must not skip any"
    return None


def _may_be_next_trial(own: FitRecord, others: list[FitRecord], attempt: int) -> str | None:
    """The job's last fit has ended, and nothing shows whether the script repeats it or has moved on."""
    if own.is_finished and all(fit.is_finished for fit in others):
        return "which is from an equal fit that has finished"
    if (own.attempt, own.process) == (attempt, _process()):
        return "which is from an equal fit that has raised"
    return None


def _process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
