"""Decides when the L2 trial runs its next round, what that round compares, and when a size has won.

A round times a block of steps at a candidate size and a block at the driver's size, in random order. So
whatever else changes the steps' times, a candidate that is no faster wins a round at most half the time.
Before each round the fit trains for long enough to afford the worst that the round can cost.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

#: Stands for the size that the driver began with, which may differ between ranks.
DEFAULT = 0

#: An even number, so that the median sees both kinds of step in a fit that alternates between two.
_TIMED_STEPS = 6
_LEAST_SPEED_UP = 1.01
#: A win scores 1 and a loss -2. With a fair coin, the chance of ever reaching 16 is under 1 in 2,200.
_LOSS, _SCORE_TO_CHOOSE, _SCORE_TO_DROP = -2, 16, -6

#: Of the fit's time. The rest of 0.1% is left for counting steps.
_SHARE = 0.0008
#: How much longer a step may take at another size. From this score on, the candidate's worst round counts.
_WORST_SLOWDOWN, _SCORE_TO_LEAD = 0.8, 3
#: A round sets the size twice. The driver may wait for the GPU each time, which costs up to half a step.
_STEPS_TO_SET = 1
_SECONDS_IN_CALLS = 0.003


@dataclass(frozen=True)
class Plan:
    """The next round. The first changes nothing, and only measures the step time and the GPU's lag."""

    start: int = 2000
    sizes: Sequence[int] = (DEFAULT,)
    """The size for each block. It is empty once the trial is over."""
    block_steps: int = 64
    results: Sequence[tuple[int, float]] = ()
    """Each earlier round's candidate and its speed-up."""
    choice: int = DEFAULT


GIVEN_UP = Plan(sizes=())


def next_plan(
    plan: Plan, seconds: Sequence[Sequence[float]], lag: int, candidates: Sequence[int], *, coin: bool
) -> Plan:
    """``seconds`` has each block's step times. At most ``lag`` steps were waiting for the GPU."""
    medians = {
        size: statistics.median(times)
        for size, times in zip(plan.sizes, seconds, strict=True)
        if len(times) > _TIMED_STEPS // 2 and min(times) > 0
    }
    results, block_steps = list(plan.results), lag + _TIMED_STEPS + 1
    if (tried := max(plan.sizes)) != DEFAULT:
        results.append((tried, medians[DEFAULT] / medians[tried] if len(medians) == 2 else 1.0))
        block_steps = max(block_steps, plan.block_steps)
    scores = {
        one: sum(1 if speed_up > _LEAST_SPEED_UP else _LOSS for size, speed_up in results if size == one)
        for one in candidates
    }
    best = max(scores, key=scores.__getitem__)
    if scores[best] >= _SCORE_TO_CHOOSE:
        return Plan(sizes=(), results=results, choice=best)
    if scores[best] <= _SCORE_TO_DROP:
        return GIVEN_UP
    slowdown = _WORST_SLOWDOWN
    if scores[best] >= _SCORE_TO_LEAD:
        seen = max(1 / speed_up - 1 for size, speed_up in results if size == best)
        slowdown = min(slowdown, max(seen, 0))
    slowed_steps = 2 * block_steps - _TIMED_STEPS - 1  # The size may apply to the queued steps too.
    cost = slowed_steps * slowdown + _STEPS_TO_SET + _SECONDS_IN_CALLS / min(medians.values(), default=0.001)
    sizes = (best, DEFAULT) if coin else (DEFAULT, best)
    return Plan(plan.start + math.ceil(cost / _SHARE), sizes, block_steps, results)
