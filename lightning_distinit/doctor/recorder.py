"""Collects this rank's results as the probes produce them."""

import threading
import time
from dataclasses import replace
from typing import Any

from lightning_distinit.doctor.records import Record


class Recorder:
    """Holds this rank's latest ``Record``. Any thread may read or update it."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.stage_began_at = time.monotonic()
        self._lock = threading.Lock()

    def update(self, **fields: Any) -> None:
        with self._lock:
            self.record = replace(self.record, revision=self.record.revision + 1, **fields)

    def begin_stage(self, stage: str) -> None:
        self.stage_began_at = time.monotonic()
        self.update(stage=stage, is_late=False)
