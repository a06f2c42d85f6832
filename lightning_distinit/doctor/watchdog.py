"""Enforces the timeout while the probes may hang, and makes sure that one rank writes the report."""

import faulthandler
import math
import time
from collections.abc import Callable, Sequence

from lightning_distinit.doctor.progress import Progress
from lightning_distinit.doctor.recorder import Recorder
from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.result_store import ResultStores
from lightning_distinit.launch import Launch

_POLL_SECONDS = 0.05
#: Extra time, on top of the timeout, for the stages that measure or try something.
_SECONDS_TO_MEASURE = {"monitor": 10.0, "all-reduce": 2.0, "links": 6.0, "copy": 2.0, "compute": 5.0}
_SECONDS_BEFORE_FALLBACK = 1.0
_SECONDS_TO_GATHER = 2.0
_SECONDS_FOR_REPORT = 15.0


class Watchdog:
    """Decides when to report. Rank 0 does so as soon as it can, and another rank only if rank 0 has not."""

    def __init__(self, launch: Launch, recorder: Recorder, timeout: float, progress: Progress) -> None:
        self._recorder, self._progress, self._timeout = recorder, progress, timeout
        self._stores = ResultStores(launch, recorder)
        self._grace = min(1.5, timeout / 6)  # Spent twice: waiting for rank 0, and collecting records.
        self._lost_at: float | None = None
        self._armed_at = -math.inf

    def run(self, report: Callable[[Sequence[Record]], int]) -> int:
        """Wait until some rank has reported, and return the exit status."""
        stores, recorder = self._stores, self._recorder
        while not stores.has_reporter and not self._is_report_due():
            self._progress.show(stores.records, time.monotonic() - recorder.stage_began_at)
            self._connect_stores()
            self._rearm_faulthandler()
            time.sleep(_POLL_SECONDS)
        faulthandler.cancel_dump_traceback_later()
        recorder.update(has_answered=True)
        status = None
        if stores.has_reporter or not stores.claim_report(1 + self._grace):
            status = self._await_status()
        self._progress.clear()
        if status is None:
            status = report(self._collect_records())
        stores.publish_status(status, 2 + recorder.record.world_size / 500)
        return status

    def _is_report_due(self) -> bool:
        own, now = self._recorder.record, time.monotonic()
        # The last stages wait for the slowest rank's computation.
        extra = _SECONDS_TO_MEASURE.get("compute" if own.stage in ("finish", "done") else own.stage, 0.0)
        deadline = self._recorder.stage_began_at + self._timeout + extra - 2 * self._grace
        if now > deadline and not own.is_late:
            self._recorder.update(is_late=True)
        if self._lost_at is not None and now > self._lost_at + _SECONDS_TO_GATHER:
            return True
        if own.rank:
            return now > deadline + self._grace
        records = self._stores.records
        if any(record.is_late for record in records):
            return True
        return len(records) >= own.world_size and (
            any(record.error for record in records) or all(record.is_final for record in records)
        )

    def _rearm_faulthandler(self) -> None:
        """If C code hangs while holding the GIL, this thread stops too, so faulthandler must exit."""
        if time.monotonic() - self._armed_at > 1:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(self._timeout + _SECONDS_FOR_REPORT, exit=True, file=2)

    def _connect_stores(self) -> None:
        stores, own = self._stores, self._recorder.record
        if own.world_size == 1:
            return
        stores.follow_rendezvous()
        if stores.job and stores.job.is_lost and self._lost_at is None:
            self._lost_at = time.monotonic()
        is_delayed = own.error or time.monotonic() - self._recorder.stage_began_at > _SECONDS_BEFORE_FALLBACK
        is_cut_off = stores.job is None or not stores.job.is_live
        is_awaiting = own.rank == 0 and own.is_starting
        if is_delayed and (is_cut_off or is_awaiting):
            stores.open_fallbacks()

    def _collect_records(self) -> Sequence[Record]:
        """Wait for every live rank's final record. A rank that sends none is stopped or dead."""
        own, start = self._recorder.record, time.monotonic()
        while (waited := time.monotonic() - start) < max(1.0, self._grace) + own.world_size / 500:
            has_read = own.rank == 0 or waited > 0.5
            if has_read and all(record.is_final for record in self._stores.records):
                break
            time.sleep(_POLL_SECONDS)
        return self._stores.records

    def _await_status(self) -> int | None:
        """The reporter's exit status, or ``None`` if it sends none in time."""
        deadline = time.monotonic() + _SECONDS_FOR_REPORT
        while self._stores.status is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)
        return self._stores.status
