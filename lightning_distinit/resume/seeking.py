"""Brings a loader back to a saved position, and checks that it gives the same data on the way."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from lightning_distinit.compat import dataloader
from lightning_distinit.resume.fingerprints import fingerprint
from lightning_distinit.resume.generators import generators_of, set_states
from lightning_distinit.resume.iterators import CountingIterator, Progress
from lightning_distinit.resume.loaders import Method, Position, TrackedLoader, sizes_of

_log = logging.getLogger("lightning_distinit")
_SECONDS_TO_FIRST_REPORT, _SECONDS_BETWEEN_REPORTS = 5.0, 30.0

MAY_REPEAT = "this epoch may repeat or miss samples"
LOST_GENERATORS = "the generators in a loader's workers could not be saved, so they may differ"


def seek(
    tracked: TrackedLoader, position: Position, *, is_over: bool, on_progress: Callable[[], None]
) -> list[str]:
    """Go to a position, and return the reasons why that was not exact. It disturbs the global generators.

    Unless the consumer's epoch ``is_over``, the next ``iter`` goes on with it.
    """
    position, problems = _without_what_has_changed(tracked, position, is_over)
    if tracked.is_persistent:
        dataloader.drop_persistent_workers(tracked.loader)
    if is_over or position.is_over:
        _seek_end(tracked, position, on_progress)
        tracked.resumed = None if is_over else iter(())
    else:
        tracked.resumed, is_same = _seek_batch(tracked, position, on_progress)
        if not is_same:
            problems.append(
                f"the training data doesn't come as it did before, so {MAY_REPEAT} unless your code resumes"
                " the data itself"
            )
    set_states(generators_of(tracked.loader), position.generators)
    return problems


def _without_what_has_changed(
    tracked: TrackedLoader, position: Position, is_over: bool
) -> tuple[Position, list[str]]:
    problems, anew = [], Position(tracked.method.value, is_over=is_over)
    consequence = "" if is_over else f", so {MAY_REPEAT}"
    if position.method != tracked.method:
        return anew, [f"the kind of loader changed since the checkpoint{consequence}"]
    if position.sizes not in (None, sizes_of(tracked.loader)):
        # Lightning would give the loader its state too, and the loader may know what to do.
        keeps_state = tracked.method is Method.OWN_STATE and not is_over
        position = replace(anew, state=position.state) if keeps_state else anew
        problems.append(f"the batch size or the number of samples changed since the checkpoint{consequence}")
    elif position.num_workers not in (None, tracked.num_workers):
        problems.append(f"num_workers was {position.num_workers}, so random numbers in the data will differ")
        position = anew if is_over else replace(position, workers=[])
    elif position.workers is None:
        problems.append(LOST_GENERATORS)
    if position.was_restarted and not is_over:
        problems.append(f"your code looped over a loader with persistent workers in mid-epoch{consequence}")
    if tracked.num_workers and not is_over and not getattr(tracked.loader, "in_order", True):
        problems.append(f"the loader has in_order=False{consequence}")
    return position, problems


def _seek_batch(
    tracked: TrackedLoader, position: Position, on_progress: Callable[[], None]
) -> tuple[CountingIterator, bool]:
    if tracked.method is Method.OWN_STATE:
        batches = _load_state(tracked, position)
        for batch in position.ahead:
            batches.put_back(batch)
        return batches, True
    is_by_index = tracked.method is Method.SKIP
    made = position.batches if is_by_index else 0
    if "launch" in position.starts and dataloader.has_known_workers(tracked.loader):
        _go_back_to(tracked, position, "launch")
        tracked.begin_epoch(position.workers or (), made, idle=True)
    _go_back_to(tracked, position, "iter")
    batches = tracked.begin_epoch(position.workers or (), made, paused=is_by_index)
    if not (is_by_index and tracked.num_workers):  # Then the sampler has begun inside `iter`.
        _go_back_to(tracked, position, "next")
    passed = tracked.sampler.current if is_by_index and tracked.sampler is not None else batches
    report = _reporter(position.batches, is_by_index, on_progress)
    batches.note_first()
    batches.replayed_generators = position.generators_before
    is_same = passed.advance(position.batches, position.fingerprints, report)
    batches.progress.count = passed.progress.count
    if is_by_index and tracked.num_workers:
        dataloader.start_prefetching(batches.items, position.batches % tracked.num_workers)
    for expected, batch in zip(position.ahead, batches, strict=False):
        batches.put_back(batch)
        is_same &= fingerprint(batch) == expected
    batches.replayed_generators = {}
    return batches, is_same


def _seek_end(tracked: TrackedLoader, position: Position, on_progress: Callable[[], None]) -> None:
    """All that the next epoch inherits is the loader's own state, and its persistent workers."""
    loader = tracked.loader
    if position.state is not None and dataloader.is_torchdata(loader):
        batches = _load_state(tracked, position)
        if dataloader.is_map_style(loader) and not tracked.num_workers:
            next(batches.items, None)  # Or its sampler would apply the state to the next epoch.
    elif position.state is not None:
        loader.load_state_dict(position.state)
        tracked.may_be_at_end = True
    elif position.starts and tracked.method is Method.SKIP:
        # Even in another order these indices must be passed over, or the workers would load them.
        _seek_batch(tracked, replace(position, fingerprints={}), on_progress)
    elif position.starts and dataloader.is_plain(loader):
        _go_back_to(tracked, position, "launch" if "launch" in position.starts else "iter")
        tracked.begin_epoch(position.workers or (), idle=True)
    tracked.progress = Progress(position.batches, is_exhausted=True)


def _load_state(tracked: TrackedLoader, position: Position) -> CountingIterator:
    if position.state is not None:
        tracked.loader.load_state_dict(position.state)
    _go_back_to(tracked, position, "iter")
    batches = tracked.begin_epoch(position.workers or (), position.batches)
    batches.progress.count = position.batches
    return batches


def _go_back_to(tracked: TrackedLoader, position: Position, moment: str) -> None:
    set_states(generators_of(tracked.loader), position.starts.get(moment, {}))


def _reporter(total: int, is_by_index: bool, on_progress: Callable[[], None]) -> Callable[[int], None]:
    start = time.monotonic()
    due = start + _SECONDS_TO_FIRST_REPORT
    advice = "" if is_by_index else " A loader with state_dict and load_state_dict needs no replay."

    def report(count: int) -> None:
        nonlocal due
        on_progress()
        if (now := time.monotonic()) >= due:
            due, left = now + _SECONDS_BETWEEN_REPORTS, (now - start) * (total - count) / count
            message = "Going back to the checkpoint's place in the data: batch %d of %d, about %s left.%s"
            _log.info(message, count, total, timedelta(seconds=round(left)), advice)

    return report
