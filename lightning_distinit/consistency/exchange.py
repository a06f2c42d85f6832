"""Brings the ranks' facts together in the job's store, without any rank waiting for another.

The first rank to reach a point leaves its facts there. Each later rank compares digests with it, leaves only
the facts that differ, and counts itself. So a rank that agrees makes two requests, in a job of any size. The
last rank to arrive gets everything. If some rank never arrives, nothing is compared.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lightning_distinit.consistency.findings import Facts, Reports

if TYPE_CHECKING:
    from torch.distributed import Store

#: For the differing facts of one point. Later ranks leave only digests, as torch's store takes at most 8 MB.
MOST_BYTES = 2 * 1024 * 1024
#: How many of the points that a rank was first at stay in the store, for ranks that have yet to come.
_OPEN_POINTS = 16
_PARTS = ("arrived", "first", "facts", "bytes")


class Exchange:
    """One rank's part in the comparisons under ``prefix``."""

    def __init__(self, prefix: str, rank: int, world_size: int) -> None:
        self._prefix, self._rank, self._world_size = prefix, rank, world_size
        self._opened: deque[str] = deque()

    def post(
        self,
        store: "Store",
        point: str,
        facts: Mapping[str, Facts],
        is_settled: Callable[[str], bool] = lambda topic: False,
    ) -> dict[str, Reports]:
        """Call at most once for a point. The last rank gets the reports on each topic that differs.

        A rank counts as agreeing on a topic that ``is_settled``. That is asked only where it differs.
        """
        key = f"{self._prefix}/{point}"
        texts = {topic: json.dumps(one) for topic, one in facts.items() if one}
        digests = {topic: digest(text) for topic, text in texts.items()}
        first, firsts = json.loads(store.compare_set(f"{key}/first", "", json.dumps([self._rank, digests])))
        if first == self._rank:
            self._leave(store, key, digests, texts)
            self._opened.append(key)
            if len(self._opened) > _OPEN_POINTS:
                _delete(store, self._opened.popleft())
        elif changed := {
            topic: digests.get(topic)
            for topic in digests | firsts
            if digests.get(topic) != firsts.get(topic) and not (topic in digests and is_settled(topic))
        }:
            texts = {topic: text for topic, text in texts.items() if topic in changed}
            has_room = store.add(f"{key}/bytes", sum(map(len, texts.values()))) <= MOST_BYTES
            self._leave(store, key, changed, texts if has_room else {})
        if store.add(f"{key}/arrived", 1) != self._world_size:
            return {}
        # Unlike get(), this returns at once if the key has been deleted.
        lines = store.compare_set(f"{key}/facts", "", "").splitlines()
        _delete(store, key)
        return _reports(list(map(json.loads, lines)), firsts, self._world_size) if len(lines) > 1 else {}

    def _leave(self, store: "Store", key: str, digests: Mapping[str, Any], texts: Mapping[str, str]) -> None:
        append(store, f"{key}/facts", [self._rank, digests, texts])


def append(store: Any, key: str, entry: object) -> None:
    """Add a line of JSON to the key's value."""
    store.append(key, json.dumps(entry) + "\n")


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _reports(entries: list[Any], firsts: Mapping[str, str], world_size: int) -> dict[str, Reports]:
    """A rank whose facts found no room is left out, unless another rank has left the same."""
    known = {digests[topic]: text for _, digests, texts in entries for topic, text in texts.items()}
    own = {rank: digests for rank, digests, _ in entries}
    found: dict[str, Reports] = {}
    for topic in {topic for digests in own.values() for topic in digests}:
        holders: dict[str | None, list[int]] = {}
        for rank in range(world_size):
            holders.setdefault(own.get(rank, {}).get(topic, firsts.get(topic)), []).append(rank)
        reports = [(_parse(known[one]), ranks) for one, ranks in holders.items() if one in known]
        if len(reports) > 1:
            found[topic] = reports
    return found


def _parse(text: str) -> Facts:
    return {name: tuple(one) if isinstance(one, list) else one for name, one in json.loads(text).items()}


def _delete(store: "Store", key: str) -> None:
    """The count goes first, so that a rank which comes after all can't take itself for the last."""
    for part in _PARTS:
        store.delete_key(f"{key}/{part}")
