"""Notes a loader's position in its epoch, while it iterates just as it would without us."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum
from operator import itemgetter
from typing import Any

from torch.utils.data import DataLoader

from lightning_distinit.compat import dataloader
from lightning_distinit.resume.fingerprints import fingerprint
from lightning_distinit.resume.generators import States, generators_of, get_states, global_generators
from lightning_distinit.resume.iterators import CountingIterator, CountingSampler, Progress
from lightning_distinit.resume.worker_generators import WorkerGenerators


class Method(str, Enum):
    """How a loader gets back to a position."""

    OWN_STATE = "own state"
    """It has ``state_dict`` and ``load_state_dict``."""
    SKIP = "skip"
    """It loads what its sampler says, so indices can be passed over without loading a sample."""
    REPLAY = "replay"
    """Its batches are loaded again from the epoch's start, and dropped."""


@dataclass
class Position:
    """Where one rank's loader is. A checkpoint holds these fields, so their names and meanings must last."""

    method: str
    batches: int = 0
    """How many it has given since its iterator was made."""
    is_over: bool = False
    sizes: list[int | None] | None = None
    """The number of batches, and their size."""
    num_workers: int | None = None
    starts: dict[str, States] = field(default_factory=dict)
    """The generators at ``"iter"``, at the first ``"next"``, and at an earlier ``"launch"`` of workers."""
    fingerprints: dict[int, int] = field(default_factory=dict)
    generators_before: dict[int, States] = field(default_factory=dict)
    generators: States = field(default_factory=dict)
    """Those that the loader holds."""
    workers: list[States] | None = field(default_factory=list)
    """The generators that new workers start from, or ``None`` if they matter and are unknown."""
    ahead: list[Any] = field(default_factory=list)
    """The batch that was fetched ahead of its step, if any. Its fingerprint, if it can be loaded again."""
    state: Any = None
    """From the loader's own ``state_dict``."""
    was_restarted: bool = False
    """Whether a loop of the user has since reset the iterator, which persistent workers share."""


def method_for(loader: Any) -> Method:
    if dataloader.is_stateful(loader) and not dataloader.state_lacks_order(loader):
        return Method.OWN_STATE
    return Method.SKIP if dataloader.is_plain(loader) and dataloader.is_map_style(loader) else Method.REPLAY


def sizes_of(loader: Any) -> list[int | None]:
    size, length = getattr(getattr(loader, "batch_sampler", None), "batch_size", None), None
    with suppress(TypeError, NotImplementedError):
        length = len(loader)
    return [length, size if isinstance(size, int) else None]


class TrackedLoader:
    """Stands for a loader where its iterators are made. The loader itself stays as it is."""

    def __init__(self, loader: Any, *, keeps_last: bool = False) -> None:
        """``keeps_last`` is for a consumer that fetches one batch ahead."""
        self.loader, self.method, self._keeps_last = loader, method_for(loader), keeps_last
        self.num_workers = int(loader.num_workers) if isinstance(loader, DataLoader) else 0
        self.is_persistent = bool(self.num_workers and loader.persistent_workers)
        self.progress = Progress()
        self.sampler: CountingSampler | None = None
        self.resumed: Iterator[Any] | None = None
        """What the next ``iter`` returns, in place of a new epoch."""
        self.may_be_at_end = False
        """Whether the loader's next iterator may only finish the epoch that its state came from."""
        self._indices: CountingIterator | None = None  #: Of our epoch, whatever loop the user runs later.
        self._starts: dict[str, States] = {}
        self._workers: WorkerGenerators | None = None
        self._workers_at_start: list[States] | None = []

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        resumed, self.resumed = self.resumed, None
        if resumed is not None:
            return resumed
        if self.may_be_at_end:
            self.may_be_at_end = False
            for batch in (batches := self.begin_epoch()):
                batches.put_back(batch)
                return batches
        return self.begin_epoch()

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), ([self.loader],)  # A copy of a Trainer gets the loader itself.

    def begin_epoch(
        self, workers: Sequence[States] = (), batches: int = 0, *, paused: bool = False, idle: bool = False
    ) -> CountingIterator:
        """Make the loader's iterator.

        Args:
            workers: The generators that new workers start from.
            batches: How many of the epoch's batches those workers count as made.
            paused: Whether the sampler gives no indices until it is advanced.
            idle: Whether the sampler is left alone altogether, which only starts persistent workers.
        """
        loader, starts = self.loader, {"iter": get_states(generators_of(self.loader))}
        if self.is_persistent and dataloader.has_persistent_workers(loader):
            starts["launch"] = self._starts.get("launch") or self._starts.get("iter", {})
            self._keep_workers()
        else:
            self._prepare_workers(workers, batches)
            self.sampler = None
            if idle or dataloader.is_plain(loader):
                after_pass = self._workers.begin_epoch if self._workers else None
                self.sampler = CountingSampler(dataloader.index_sampler_of(loader), after_pass)
        with nullcontext() if self.sampler is None else self.sampler.starting(paused=paused, idle=idle):
            items = dataloader.iterate(loader, self.sampler, self._workers)
        counting = CountingIterator(
            items,
            takes_fingerprints=self.method is Method.REPLAY,
            keeps_last=self._keeps_last,
            shares_generators=self.method is Method.REPLAY and not self.num_workers,
            before_first=lambda: starts.update(next=get_states(generators_of(loader))),
        )
        if idle and not dataloader.is_plain(loader):  # torchdata keeps its own sampler's state.
            self.sampler = None
            dataloader.use_own_sampler(loader)
        self._starts, self.progress = starts, counting.progress
        self._indices = None if self.sampler is None else self.sampler.current
        return counting

    def position(self, *, is_over: bool, is_ahead: bool = False, unfinished: int = 0) -> Position:
        """Where the loader is, without its own state.

        Args:
            is_over: Whether the epoch needs no further batch.
            is_ahead: Whether the last batch was fetched ahead of its step.
            unfinished: How many batches before that one must be trained on again.
        """
        progress, has_state = self.progress, self.method is Method.OWN_STATE
        is_over = is_over or progress.is_exhausted
        is_ahead = is_ahead and not is_over
        batches = progress.count if has_state else max(0, progress.count - is_ahead - unfinished)
        own = {
            name: one for name, one in generators_of(self.loader).items() if name not in global_generators()
        }
        position = Position(self.method.value, batches, is_over, sizes_of(self.loader), self.num_workers)
        position.generators = get_states(own)
        if is_ahead and (has_state or not unfinished):
            position.ahead = [progress.last if has_state else fingerprint(progress.last)]
        if self.is_persistent or not is_over:
            is_by_index = self.sampler is not None and self.method is Method.SKIP
            order = self.sampler.current.progress if self.sampler is not None and is_by_index else progress
            position.starts, position.generators_before = dict(self._starts), order.generators_before
            repeatable = (1, *order.generators_before) if order.generators_before else order.fingerprints
            position.fingerprints = {n: value for n, value in order.fingerprints.items() if n in repeatable}
            position.was_restarted = self.sampler is not None and self.sampler.current is not self._indices
            position.workers = self._workers_at(position) if self.num_workers else []
        return position

    def _prepare_workers(self, restored: Sequence[States], batches: int) -> None:
        self._workers, self._workers_at_start = None, list(restored)
        is_repeated_by_replay = self.method is Method.REPLAY and not self.is_persistent
        if self.num_workers and dataloader.has_known_workers(self.loader) and not is_repeated_by_replay:
            with suppress(OSError):  # No shared memory.
                self._workers = WorkerGenerators(self.loader, restored, batches)

    def _keep_workers(self) -> None:
        if self._workers is None:
            self._workers_at_start = None
        elif self.method is Method.REPLAY:
            self._workers_at_start = self._workers.latest()
        elif self.sampler is None and dataloader.is_map_style(self.loader):  # A sampler reports by itself.
            prefetched = self.loader.prefetch_factor * self.num_workers
            self._workers.begin_epoch(min(len(self), self.progress.count + prefetched))

    def _workers_at(self, position: Position) -> list[States] | None:
        if self.method is Method.REPLAY and not position.is_over:
            return self._workers_at_start
        if self._workers is None:
            return None if self._starts or dataloader.has_persistent_workers(self.loader) else []
        if position.was_restarted:
            if (states := self._workers_after_users_loop(position)) is not None:
                return states
        elif self.method is Method.REPLAY:
            return self._workers.latest()
        elif dataloader.resumes_at_next_batch(self.loader):
            return self._workers.after(position.batches)
        # The workers may go through earlier samples again, for which later generators would be wrong.
        latest = self._workers.latest()
        return None if latest is None or any(latest) else []

    def _workers_after_users_loop(self, position: Position) -> list[States] | None:
        """Resuming can go on from these only if it will load nothing more of our own epoch."""
        assert self._workers and self.sampler is not None and self._indices
        own = self._indices.progress
        is_complete = position.is_over and own.is_exhausted and own.count == position.batches
        return self._workers.after(self.sampler.current.progress.count) if is_complete else None
