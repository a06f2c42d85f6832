"""Connects the L2 trial to a fit's steps, its GPU and the job's store."""

import json
import logging
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from lightning_distinit.compat import c10d
from lightning_distinit.gpu import l2
from lightning_distinit.gpu.l2_plan import GIVEN_UP, Plan
from lightning_distinit.gpu.l2_trial import Trial
from lightning_distinit.session import Session

_log = logging.getLogger("lightning_distinit")


class TrainerL2:
    """One fit's trial. If any part of it fails on any rank, all ranks keep the driver's size."""

    def __init__(self, session: Session, device: torch.device, rank: int) -> None:
        self._session, self._device, self._rank = session, device, rank
        self._step, self._prefix = -1, "distinit/l2"
        self._trial: Trial | None = None
        self._try(self._begin)

    def _begin(self) -> None:
        self._prefix += f"/{_store().add(f'{self._prefix}/fits/{self._rank}', 1)}"
        size = l2.granularity()
        default = self._session.drivers_l2_sizes.setdefault(self._device, size)
        if size != default:  # An earlier fit has chosen it, perhaps for another model.
            self._set_size(default)
        self._trial = Trial(default, self._set_size, self._record_event, self._agree)

    def before_step(self) -> None:
        self._step += 1
        if (trial := self._trial) is None or self._step < trial.plan.start:
            return
        # During a capture, any call could spoil the user's CUDA graph.
        self._try(lambda: None if torch.cuda.is_current_stream_capturing() else trial.before_step(self._step))
        if self._trial and not trial.plan.sizes:
            self._trial = None
            if (choice := trial.plan.choice) and self._rank == 0:
                _log.info(
                    "lightning-distinit: Steps are %.2f times as fast with an L2 fetch size of %d B. To have"
                    " it from the first step, pass l2_fetch_granularity=%d.",
                    statistics.median(speed_up for size, speed_up in trial.plan.results if size == choice),
                    *(choice, choice),
                )

    def pause(self) -> None:
        """Call before an evaluation, and when the fit ends or raises."""
        if self._trial and self._step >= self._trial.plan.start:
            self._try(self._trial.pause)

    def _set_size(self, size: int) -> None:
        if (actual := l2.granularity(size)) != size:
            raise OSError(f"the driver kept {actual}")

    def _record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _agree(self, step: int, proposal: Plan) -> Plan:
        """The first rank to end a round decides for all. Neither request waits for another rank."""
        store = _store()
        own = GIVEN_UP if store.check([f"{self._prefix}/failed"]) else proposal
        return Plan(**json.loads(store.compare_set(f"{self._prefix}/{step}", "", json.dumps(asdict(own)))))

    def _try(self, action: Callable[[], None]) -> None:
        """Run it on this rank's GPU, whichever the user has made current. An error ends the trial."""
        try:
            with torch.cuda.device(self._device):
                action()
        except Exception as error:  # Tuning is not worth a job.
            trial, self._trial, is_first = self._trial, None, True
            with suppress(Exception):
                is_first = _store().add(f"{self._prefix}/failed", 1) == 1
            if trial is None:  # The start has warned of a driver that doesn't answer at all.
                return
            with suppress(Exception), torch.cuda.device(self._device):
                l2.granularity(self._session.drivers_l2_sizes[self._device])
            if is_first:
                self._session.warn_once(l2.notice("auto", str(error).partition("\n")[0]))


def _store() -> Any:
    """It is not kept, as a reference to it would outlive the group."""
    return c10d.default_store()
