"""Compares the ranks at named points, and prints or raises what it finds, once for the job."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

import torch.distributed as dist

from lightning_distinit.compat import c10d
from lightning_distinit.consistency.exchange import Exchange, append, digest
from lightning_distinit.consistency.findings import RULES, Facts, Finding, keys_at_stake
from lightning_distinit.errors import LaunchError
from lightning_distinit.options import ConsistencyChecks

_log = logging.getLogger("lightning_distinit")
_ROOT = "distinit/consistency"
#: How often rank 0 looks for a point's findings. With NCCL it may be some steps ahead of the last rank.
_LOOKS = 3


class Checker:
    """For one run. All ranks make one together.

    Call ``post`` ahead of a collective that the job runs anyway, and ``report`` behind it. The last rank to
    post has left its findings in the store by then.
    """

    def __init__(self, mode: ConsistencyChecks, name: str | None) -> None:
        """All ranks give a ``name`` that is new to the store, unless the store itself is new to the job."""
        self._is_strict, self._rank = mode == "error", dist.get_rank()
        self._posted: set[str] = set()
        self._looks = self._reported = 0
        self._run = f"{_ROOT}/{name or _store().add(f'{_ROOT}/runs/{self._rank}', 1)}"
        self._exchange = Exchange(self._run, self._rank, dist.get_world_size())

    def post(self, point: str, topics: Mapping[str, Callable[[], Facts]]) -> None:
        """Ranks are compared where they give the same ``point``. A rank's later calls for it do nothing."""
        if point in self._posted:
            return
        self._posted.add(point)
        facts, own = {}, []
        for topic, collect in topics.items():
            with skipping_on_error():
                facts[topic] = collect()
        with skipping_on_error():
            if self._rank == 0:
                self._looks = _LOOKS
            elif self._is_strict or "start" in topics:
                self._looks = 1
            reports = self._exchange.post(_store(), digest(point), facts, partial(self._is_settled, facts))
            found = [one for topic, rule in RULES.items() for one in rule(reports.get(topic, ()))]
            own = self._hand_over(found)
        self._announce(own)

    def report(self) -> None:
        """It asks the store only in the first calls after a ``post``."""
        if self._looks:
            self._looks -= 1
            self._announce(self._new_findings(), is_printer=self._rank == 0)

    def finish(self) -> None:
        """From here on, the last rank to post prints its findings itself."""
        if self._rank == 0:
            self._looks = 1
            with skipping_on_error():
                _store().add(f"{self._run}/finished", 1)
        self.report()

    def _is_settled(self, facts: Mapping[str, Facts], topic: str) -> bool:
        keys = keys_at_stake(topic, facts[topic])
        return keys is not None and not self._is_strict and _store().check(_said_keys(keys))

    def _hand_over(self, found: list[Finding]) -> list[Finding]:
        """Leaves the findings for rank 0, and returns those that can't wait for it."""
        store = _store()
        found = [one for one in found if self._stops(one) or not store.check(_said_keys(one.keys))]
        if not found:
            return []
        append(store, f"{self._run}/findings", [asdict(one) for one in found])
        is_finished = store.check([f"{self._run}/finished"])
        return [one for one in found if one.is_urgent or is_finished]

    def _new_findings(self) -> list[Finding]:
        with skipping_on_error():
            if _store().check([key := f"{self._run}/findings"]):
                lines = _store().get(key).splitlines()[self._reported :]
                self._reported += len(lines)
                return [Finding(**one) for line in lines for one in json.loads(line)]
        return []

    def _announce(self, found: list[Finding], *, is_printer: bool = True) -> None:
        if fatal := [one for one in found if self._stops(one)]:
            why = "To go on all the same, pass consistency_checks=False."
            if not fatal[0].is_fatal:
                why = "The job stops because consistency_checks='error'."
            raise LaunchError(f"{fatal[0].text} {why}")
        for one in found if is_printer else ():
            with skipping_on_error():
                if 1 in [_store().add(key, 1) for key in _said_keys(one.keys)]:
                    _log.warning("lightning-distinit: %s", one.text)

    def _stops(self, finding: Finding) -> bool:
        return finding.is_fatal or self._is_strict


@contextmanager
def skipping_on_error() -> Iterator[None]:
    """A check that fails to run must not cost the job."""
    try:
        yield
    except Exception:
        _log.debug("lightning-distinit: A consistency check was skipped.", exc_info=True)


def _said_keys(keys: Iterable[str]) -> list[str]:
    return [f"{_ROOT}/said/{digest(key)}" for key in keys]


def _store() -> dist.Store:
    """It is not kept, as a reference to it would outlive the group."""
    store = c10d.default_store()
    if store is None:
        raise RuntimeError("There is no process group.")
    return store
