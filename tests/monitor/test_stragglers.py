"""A slow rank is named, and noise is not."""

import random

import pytest

from benchmarks.stragglers import NOISE, named_in_simulated_fit
from lightning_distinit.monitor import messages as m
from tests.monitor.events import only

MS = 1000
COMPUTING, DATA = ", which spends that time computing", " to get its batch"


def rounds(count, slow=(10, 90, 0), usual=(10, 60, 30), seconds=20, windows=8, ends=True):
    """Rank 2 has the times ``slow``: milliseconds for data, computing and waiting."""
    return [
        (rank, m.StepTimes(1, number, seconds, *[(MS * part,) * windows for part in parts], is_last))
        for number in range(count)
        for is_last in [ends and number == count - 1]
        for rank, parts in enumerate([usual, usual, slow])
    ]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (rounds(1), COMPUTING),
        (rounds(2, ends=False), COMPUTING),
        (rounds(9), COMPUTING),
        (rounds(1, slow=(40, 60, 0)), DATA),
        (
            rounds(1, slow=(40, 60, 0), usual=(10, 90, 0)),
            DATA,
        ),  # The others wait in their forward pass.
    ],
)
def test_a_slow_rank_is_named_once(events, cause):
    (notice,) = only(m.Notice, events)
    assert "rank 2 on node2" in notice.text
    assert f"In each step of 100.0 ms, the others wait 30.0 ms (30%) for rank 2{cause}." in notice.text


SILENT = {
    "by a tenth": rounds(9, slow=(10, 90, 0), usual=(10, 80, 10)),
    "for one round": rounds(1, seconds=500, ends=False),
    "for some seconds": rounds(9, seconds=3, ends=False),
    "in a very short fit": rounds(1, seconds=4),
    "over a few steps": rounds(1, windows=4),
    "by under a millisecond": rounds(9, slow=(0, 2, 0), usual=(0, 1, 1)),
    "and nobody waits": rounds(9, usual=(10, 60, 0)),
    "while a rank says nothing": [event for event in rounds(9) if event[0]],
    "in evaluations alone": rounds(9, slow=(0, 0, 0), usual=(0, 0, 0)),
}


@pytest.mark.parametrize("name", SILENT)
def test_a_rank_is_not_named_that_is_slower(name):
    assert only(m.Notice, SILENT[name]) == []


@pytest.mark.parametrize("noise", NOISE)
def test_noise_names_nobody_and_hides_no_rank_that_takes_thrice_as_long(noise):
    generator = random.Random(0)
    assert not any(named_in_simulated_fit(generator, NOISE[noise], 2, 400) for _ in range(20))
    assert named_in_simulated_fit(generator, NOISE[noise], 4, 400, slowdown=3) == {0}
