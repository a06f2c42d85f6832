"""Iterators that count what they give, and can later be brought to the same place."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning_distinit.resume.fingerprints import fingerprint
from lightning_distinit.resume.generators import States, get_states, global_generators, set_states


@dataclass
class Progress:
    """How far an iterator has come. It outlives the iterator, which may own worker processes."""

    count: int = 0
    is_exhausted: bool = False
    fingerprints: dict[int, int] = field(default_factory=dict)
    """Of items 1, 2, 4, 8 and so on, which shows a different order at almost no cost."""
    generators_before: dict[int, States] = field(default_factory=dict)
    """The global generators before the latest item that a replay must give to the bit, by its number."""
    last: Any = None
    """Only kept on request."""


class CountingIterator:
    """Passes on batches, or batches of indices."""

    def __init__(
        self,
        items: Iterator[Any],
        *,
        takes_fingerprints: bool,
        keeps_last: bool = False,
        shares_generators: bool = False,
        before_first: Callable[[], None] | None = None,
    ) -> None:
        """``shares_generators``: items are made in this process, between the model's own draws."""
        self.items, self.progress, self._before_first = items, Progress(), before_first
        self.is_paused = False
        """While paused it seems to be empty, so that a loader's workers start with nothing to do."""
        self._takes_fingerprints, self._keeps_last = takes_fingerprints, keeps_last
        self._shares_generators = shares_generators
        self.replayed_generators: Mapping[int, States] = {}
        """An earlier iterator's ``generators_before``."""
        self._put_back: list[Any] = []

    def __iter__(self) -> "CountingIterator":
        return self

    def __next__(self) -> Any:
        if self.is_paused:
            raise StopIteration
        self.note_first()
        progress, count = self.progress, self.progress.count + 1
        is_checked = self._takes_fingerprints and not count & (count - 1)
        if self._shares_generators and (is_checked or self._keeps_last) and not self._put_back:
            set_states(global_generators(), self.replayed_generators.get(count, {}))
            progress.generators_before = {count: get_states(global_generators())}
        try:
            item = self._put_back.pop() if self._put_back else next(self.items)
        except StopIteration:
            progress.is_exhausted = True
            raise
        progress.count = count
        if is_checked:
            progress.fingerprints[count] = fingerprint(item)
        if self._keeps_last:
            progress.last = item
        return item

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # As Lightning does with a loader's iterator, when a Trainer is copied.

    def note_first(self) -> None:
        """Call ``before_first``, unless that has been done."""
        if self._before_first:
            self._before_first()
            self._before_first = None

    def put_back(self, item: Any) -> None:
        self._put_back.append(item)
        self.progress.count -= 1

    def advance(self, count: int, expected: Mapping[int, int], on_item: Callable[[int], None]) -> bool:
        """Pass over items, and return whether they were the ``expected`` ones.

        If even the first is not, nothing is passed over: the data may have found its place by itself.
        """
        self.is_paused, progress = False, self.progress
        for item in self if count else ():
            if progress.count == 1 and expected.get(1, progress.fingerprints[1]) != progress.fingerprints[1]:
                self.put_back(item)
                return False
            on_item(progress.count)
            if progress.count == count:
                break
        seen = progress.fingerprints.items()
        return progress.count == count and all(expected.get(n, value) == value for n, value in seen)


class CountingSampler:
    """Stands for a loader's sampler or batch sampler inside the loader's iterator."""

    def __init__(self, sampler: Any, after_pass: Callable[[int], None] | None = None) -> None:
        """``after_pass`` learns how many items an iterator gave, when the next one is made."""
        self._sampler, self._after_pass = sampler, after_pass
        self._starts_paused = self._is_idle = False
        self.current = CountingIterator(iter(()), takes_fingerprints=True)

    @contextmanager
    def starting(self, *, paused: bool, idle: bool) -> Iterator[None]:
        """Only for iterators made meanwhile. With persistent workers, the user's own loops use it too."""
        self._starts_paused, self._is_idle = paused, idle
        try:
            yield
        finally:
            self._starts_paused = self._is_idle = False

    def __iter__(self) -> CountingIterator:
        if self._after_pass:
            self._after_pass(self.current.progress.count)
        self.current = CountingIterator(iter(() if self._is_idle else self._sampler), takes_fingerprints=True)
        self.current.is_paused = self._starts_paused
        return self.current

    def __len__(self) -> int:
        return len(self._sampler)
