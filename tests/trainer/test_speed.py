"""What makes a step fast, counted and not timed."""

import os
import subprocess
import time

import pytest
from lightning.pytorch import Callback

from tests.support import internals
from tests.support.actions import spin
from tests.support.forked import bare_ranks, succeed, values
from tests.support.gloo import gloo_policies
from tests.support.model import Witness, fit, loader, make_trainer
from tests.support.requirements import needs_named_gloo_threads, needs_sigterm_broadcast
from tests.support.scripts import python


class Counter(Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, *_):
        self.counts.append(internals.collectives_so_far())


def collectives_in_the_last_step(strategy):
    counter = Counter()
    fit({"strategy": strategy, "callbacks": [counter]})
    return counter.counts[-1] - counter.counts[-2]


def test_a_step_has_no_collective_but_the_gradients():
    assert values(collectives_in_the_last_step, bare_ranks(2), {}) == [1, 1]


@needs_sigterm_broadcast
def test_without_the_guard_lightning_keeps_its_own_broadcast():
    assert values(collectives_in_the_last_step, bare_ranks(2), {"failure_guard": False}) == [2, 2]


def fit_twice_with_workers(count):
    for _ in range(2):
        # By default the workers would come from a new fork server, which imports Lightning again.
        data = loader(num_workers=count, multiprocessing_context="fork")
        make_trainer({"affinity": [sorted(os.sched_getaffinity(0))]}).fit(Witness(), data)


@pytest.mark.parametrize(("extra", "warnings"), [(0, 0), (1, 1)])
def test_more_workers_than_cpus_get_one_warning(extra, warnings):
    (outcome,) = succeed(fit_twice_with_workers, [{}], len(os.sched_getaffinity(0)) + extra)
    assert outcome.output.count("oversubscribes this rank's") == warnings


def fit_as_if_alone(strategy):
    internals.pretend_to_be_alone()
    fit({"strategy": strategy})
    return gloo_policies()


def come_and_go(strategy):
    """A busy process on the rank's CPU. Returns the policies while it runs, and when the CPU is free."""
    found = []
    fit({"strategy": strategy})
    internals.replace_load_measurement(None)
    with subprocess.Popen(python(spin)) as busy:
        for awaited in (os.SCHED_OTHER, os.SCHED_BATCH):
            deadline = time.monotonic() + 20
            while gloo_policies()[-1] != awaited and time.monotonic() < deadline:
                time.sleep(0.05)
            found.append(gloo_policies())
            busy.kill()
            internals.pretend_to_be_alone()
    return found


ONE_EACH = {"affinity": [[min(os.sched_getaffinity(0))], [max(os.sched_getaffinity(0))]]}


@needs_named_gloo_threads
def test_gloos_polling_thread_preempts_nobody_on_a_rank_with_one_cpu():
    assert values(fit_as_if_alone, bare_ranks(2), ONE_EACH) == [[os.SCHED_OTHER, os.SCHED_BATCH]] * 2
    assert values(fit_as_if_alone, bare_ranks(2), {"affinity": None}) == [[os.SCHED_OTHER] * 2] * 2


@needs_named_gloo_threads
def test_gloos_polling_thread_does_not_queue_behind_another_process():
    expected = [[os.SCHED_OTHER] * 2, [os.SCHED_OTHER, os.SCHED_BATCH]]
    assert values(come_and_go, bare_ranks(2), ONE_EACH) == [expected] * 2
