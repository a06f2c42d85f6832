"""Compares the ranks' step times, window by window, to find ranks that keep the others waiting.

Ranks time the same windows of steps, and send their means in rounds.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median, median_low

from lightning_distinit.monitor.messages import StepTimes

STEPS_IN_A_WINDOW = 16
WINDOWS_IN_A_ROUND = 8
#: A rank is slow in a round if it takes this share of a step longer than the typical rank in the median
#: window, and half of that in nearly every window.
_SHARE_OF_STEP = 0.15
_LEAST_MICROSECONDS = 1000
_LEAST_WINDOWS = 5
#: How long a rank must have been slow before it is named during a run, and at the run's end.
_SECONDS_IN_A_RUN, _SECONDS_AT_THE_END = 30.0, 5.0
_MOST_OPEN_ROUNDS = 4


def gap_after(windows: int) -> int:
    """The steps until the next window. Gaps grow from round to round, until one step in 16 is timed."""
    return STEPS_IN_A_WINDOW * ((1 << min(windows // WINDOWS_IN_A_ROUND, 4)) - 1)


@dataclass(frozen=True)
class Straggler:
    """A rank that has been slow in the latest rounds. Times are those of the last, in seconds."""

    rank: int
    delay: float
    step_time: float
    is_in_data: bool
    rounds: int = 1
    seconds: float = 0.0
    """The length of those rounds."""


@dataclass
class StepStatistics:
    """Of the present run."""

    world_size: int
    named: dict[int, Straggler] = field(default_factory=dict)
    """The ranks on which there has been enough evidence, in any run."""
    totals: dict[int, list[int]] = field(default_factory=dict)
    """By rank: the windows of its latest run that had any, and the sum of their means for each phase."""
    _open: dict[tuple[int, int], dict[int, StepTimes]] = field(default_factory=dict)
    _slow: dict[int, Straggler] = field(default_factory=dict)
    _seconds: float = 0.0

    def add(self, rank: int, times: StepTimes) -> None:
        if not len(times.data) == len(times.computing) == len(times.waiting):
            return
        if windows := sum(map(bool, times.computing)):
            sums = (windows, sum(times.data), sum(times.computing), sum(times.waiting))
            earlier = self.totals.get(rank, [0] * 4) if times.round else [0] * 4
            self.totals[rank] = [a + b for a, b in zip(earlier, sums, strict=True)]
        key = (times.run, times.round)
        self._open.setdefault(key, {})[rank] = times
        if len(self._open[key]) == self.world_size:
            self._judge(self._open.pop(key))
        elif len(self._open) > _MOST_OPEN_ROUNDS:  # Some rank takes fewer steps, or none.
            del self._open[next(iter(self._open))]

    def _judge(self, ranks: dict[int, StepTimes]) -> None:
        first, is_last = next(iter(ranks.values())), any(times.is_last for times in ranks.values())
        if first.round == 0:
            self._slow, self._seconds = {}, 0.0
        self._seconds += first.seconds
        if (found := slow_in_round(ranks)) is not None:
            earlier, self._slow = self._slow, {}
            for rank, (delay, step_time, is_in_data) in found.items():
                rounds, seconds = (one.rounds, one.seconds) if (one := earlier.get(rank)) else (0, 0.0)
                self._slow[rank] = Straggler(
                    rank, delay, step_time, is_in_data, rounds + 1, seconds + first.seconds
                )
        for rank, slow in self._slow.items():
            has_lasted = slow.rounds > 1 and slow.seconds >= _SECONDS_IN_A_RUN
            is_most_of_run = slow.seconds >= max(_SECONDS_AT_THE_END, self._seconds / 2)
            if has_lasted or (is_last and is_most_of_run):
                self.named.setdefault(rank, slow)


def slow_in_round(ranks: dict[int, StepTimes]) -> dict[int, tuple[float, float, bool]] | None:
    """Each slow rank's delay, the step time, and whether data is the cause. ``None`` for too few windows.

    Collectives that we don't see count as computing, and hide the wait that a slow loader causes. So the
    time for data is also compared by itself.
    """
    in_data: dict[int, list[float]] = defaultdict(list)
    in_all: dict[int, list[float]] = defaultdict(list)
    step_times = []
    for window in range(min(len(times.data) for times in ranks.values())):
        data = [times.data[window] for times in ranks.values()]
        own = [times.data[window] + times.computing[window] for times in ranks.values()]
        whole = [one + times.waiting[window] for one, times in zip(own, ranks.values(), strict=True)]
        if not all(own):  # It had no ordinary step.
            continue
        usual_data, usual_own, step_time = median_low(data), median_low(own), median_low(whole)
        step_times.append(step_time)
        for rank, its_data, its_own, its_whole in zip(ranks, data, own, whole, strict=True):
            # Whatever makes its step longer than the others' steps, they have not waited for.
            unshared = max(0, its_whole - step_time)
            in_data[rank].append((its_data - usual_data - unshared) / step_time)
            in_all[rank].append((its_own - usual_own - unshared) / step_time)
    if len(step_times) < _LEAST_WINDOWS:
        return None
    step_time, found = median_low(step_times), {}
    outliers = len(step_times) // WINDOWS_IN_A_ROUND
    for rank in ranks:
        shares = sorted(map(max, in_data[rank], in_all[rank]))
        share = shares[(len(shares) - 1) // 2]
        is_steady = shares[outliers] > _SHARE_OF_STEP / 2
        if is_steady and share > _SHARE_OF_STEP and share * step_time > _LEAST_MICROSECONDS:
            found[rank] = (share * step_time / 1e6, step_time / 1e6, median(in_data[rank]) > share / 2)
    return found
