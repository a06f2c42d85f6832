"""The metrics that ``self.log`` syncs between ranks. Another thread may ask, and Lightning isn't imported."""

from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any


def synced_metrics(trainer: Any) -> tuple[str, ...]:
    """The names that this rank has logged with ``sync_dist=True``."""
    with suppress(AttributeError):
        batches = trainer.fit_loop.epoch_loop
        loops = (batches, batches.val_loop, trainer.validate_loop, trainer.test_loop)
        entries = [entry for loop in loops for entry in list(loop._results.values())]
        return tuple(sorted({str(entry.meta.name) for entry in entries if entry.meta.sync.should}))
    return ()


def metric_being_synced(frames: Iterable[FrameType]) -> str:
    """Its name, from a stack that begins with the outermost frame."""
    for frame in frames:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        with suppress(AttributeError, KeyError):
            if file.endswith("/logger_connector/result.py") and function in ("update", "compute"):
                return str(frame.f_locals["self"].meta.name)
            if file.endswith("/torchmetrics/metric.py") and function == "sync":
                return type(frame.f_locals["self"]).__name__
    return ""
