"""A rank beside other processes. Tests share the cores, so only the measurement's tests use the real load."""

import multiprocessing
import os
import posix
import queue
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from lightning_distinit.placement import mask as mask_module
from lightning_distinit.placement import watcher
from lightning_distinit.placement.load import Counters, Descendants, Load, read_counters
from lightning_distinit.placement.loader import bind_workers
from lightning_distinit.placement.mask import RankMask
from tests.placement.test_binding import binding, masks, start_thread, take
from tests.support import internals
from tests.support.gloo import gloo_policies
from tests.support.requirements import needs_named_gloo_threads

CROWDED = {"others": 0.5, "waiting": 0.5}
SPIN = "import time\nend = time.monotonic() + 60\nwhile time.monotonic() < end: pass"


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (Load(others=0.5, waiting=0.4), True),
        (Load(others=3, children=2, waiting=1), True),
        (Load(others=0.5, children=0.5, waiting=1), False),  # Its own workers.
        (Load(waiting=3), False),  # Its own threads.
        (Load(others=1), False),  # It has cores to spare, or the kernel counts nothing.
        (Load(others=0.1, waiting=0.1), False),
    ],
)
def test_only_waiting_for_a_neighbour_counts(load, expected):
    assert watcher.waits_for_neighbour(load) == expected


def test_threads_and_children_may_come_and_go_between_two_readings():
    start = Counters(clock=10, not_others=20, children={1: 9, 2: 1}, waiting={1: 9}, cpus=4)
    end = Counters(clock=12, not_others=25, children={2: 2, 3: 1}, waiting={3: 1}, cpus=4)
    assert end.since(start) == Load(others=1.5, children=1, waiting=0.5)


def test_scans_in_vain_take_a_thousandth_of_the_time_but_the_first_ones_follow_at_once(monkeypatch):
    mask, ended, cost = RankMask(os.sched_getaffinity(0)), threading.Event(), 0.005
    pauses, scans = [], []

    def sleep(seconds):
        pauses.append(seconds)
        if sum(pauses) >= 1000:
            mask.drop()
            ended.set()

    def read(cpus, descendants):
        if descendants:
            scans.append(sum(pauses))
        return Counters(clock=sum(pauses), not_others=0, children={}, waiting={}, cpus=1)

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses), thread_time=lambda: len(scans) * cost)
    monkeypatch.setattr(watcher, "time", clock)
    monkeypatch.setattr(watcher, "read_counters", read)
    watching = watcher.LoadWatcher(mask, Mock())
    watching.may_widen = True
    watching.update()
    assert ended.wait(30)
    assert scans[:6] == [0.25, 0.5, 0.5, 1, 1, 2]
    assert len(scans) * cost == pytest.approx(1, rel=0.1)


def test_idle_time_is_read_for_the_right_cpu(two_cores):
    def by_psutil():
        times = psutil.cpu_times(percpu=True)[two_cores[1]]
        return times.idle + times.iowait + times.steal + time.process_time()

    assert by_psutil() - 0.1 < read_counters(frozenset(two_cores[1:]), None).not_others < by_psutil() + 0.1


@contextmanager
def started(code):
    with subprocess.Popen([sys.executable, "-S", "-c", code]) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def until(condition):
    """Keeps the CPU busy, as a rank would."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline


def count_a_child(a, b, both):
    take([[a], [b]], 0)
    descendants = Descendants()
    assert descendants.find() == []
    with started(SPIN) as child:
        until(lambda: psutil.Process(child).cpu_times().user > 0.1)
        assert descendants.find() == [child]
        counters = read_counters(frozenset({a}), descendants)
        assert counters.children[child] >= 0.1 and counters.waiting[child] > 0
        assert child not in read_counters(frozenset({b}), descendants).children
        descendants.other_ranks = [child]
        assert descendants.find() == []
    assert read_counters(frozenset({a}), descendants).children[os.getpid()] >= 0.1


def test_the_time_of_children_on_the_ranks_cpus_is_its_own_even_when_they_have_ended(run):
    run(count_a_child)


def meet_a_neighbour(a, b, both):
    internals.shorten_pauses_of_the_load_watcher()
    own = take("exclusive", 0).cpus
    os.sched_setaffinity(int(os.environ["NEIGHBOUR"]), own)
    binding.watch_load()
    until(lambda: masks() == {both} and os.sched_getaffinity(0) == own)
    internals.pretend_to_be_alone()
    until(lambda: masks() == {own})


@pytest.mark.slow
def test_a_rank_leaves_its_core_to_a_real_neighbour_and_comes_back(run):
    with started(SPIN) as neighbour:
        run(meet_a_neighbour, NEIGHBOUR=neighbour)


def watch():
    """Returns a function that reports one load, and waits until the watcher asks for the next."""
    loads, asked = queue.Queue(), queue.Queue()
    internals.shorten_pauses_of_the_load_watcher()
    internals.replace_load_measurement(lambda _: asked.put(None) or loads.get())
    binding.watch_load()
    asked.get(timeout=30)

    def report(load):
        loads.put(load)
        asked.get(timeout=30)

    return report


def widen_with_a_worker(a, b, both):
    own = take("exclusive", 0).cpus
    moved = start_thread()
    os.sched_setaffinity(moved, both - own)
    report = watch()
    with started("import time; time.sleep(60)") as worker:
        with binding.widened():  # It stays wide for this reason when the neighbour has gone.
            report(CROWDED)
            assert (binding.allowed_cpus(), binding.worker_cpus()) == (both, own)
            assert os.sched_getaffinity(worker) == both and masks() == {both, both - own}
        assert os.sched_getaffinity(worker) == own and masks() == {own, both - own}


@pytest.mark.slow
def test_workers_move_with_their_rank_but_a_thread_that_has_moved_itself_stays(run):
    run(widen_with_a_worker)


class WorkersCpus(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return posix.sched_getaffinity(0)


def live_beside_a_neighbour(a, b, both):
    own = take("exclusive", 0).cpus
    loader = DataLoader(WorkersCpus(), num_workers=1, collate_fn=list, multiprocessing_context="fork")
    bind_workers(loader, binding.worker_cpus())
    report = watch()
    os.sched_setaffinity(0, both - own)  # As NCCL does for a moment.
    report({})
    os.sched_setaffinity(0, own)

    end_stay = internals.hold_the_load_watcher()
    reporting = threading.Thread(target=report, args=[CROWDED])
    reporting.start()
    until(lambda: masks() == {both})
    assert os.sched_getaffinity(0) == os.sched_getaffinity(os.getpid()) == own
    assert list(loader) == [[both]]
    with started("import time; time.sleep(60)") as child:
        with binding.widened():
            assert os.sched_getaffinity(0) == both
        os.sched_setaffinity(0, both - own)
        end_stay()
        time.sleep(0.3)
        os.sched_setaffinity(0, both)
        reporting.join()
        assert masks() == {own} and os.sched_getaffinity(child) == own
    assert os.sched_getaffinity is posix.sched_getaffinity and list(loader) == [[own]]


def test_a_script_counts_the_same_cpus_beside_a_neighbour_and_all_go_back_afterwards(run):
    run(live_beside_a_neighbour)


def ask_while_the_mask_narrows(a, b, both):
    os.sched_setaffinity(0, {a})
    rank, answers = RankMask(frozenset(both)), []
    rank.widen("neighbour", rank.allowed)
    me, swap = threading.get_native_id(), mask_module.swap_masks
    asking = threading.Thread(target=lambda: answers.append(rank.seen_without("neighbour", me)))
    mask_module.swap_masks = lambda *arguments: (asking.start(), asking.join(0.1), swap(*arguments))
    rank.narrow("neighbour")
    asking.join()
    assert answers == [{a}]


@pytest.mark.slow
def test_a_script_counts_the_same_cpus_while_its_threads_are_being_moved(run):
    run(ask_while_the_mask_narrows)


def leave_and_return_with_a_group(a, b, both):
    take("exclusive", 0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    report = watch()
    for load, policy in [(CROWDED, os.SCHED_OTHER), ({}, os.SCHED_BATCH)]:
        report(load)
        assert gloo_policies()[-1] == policy
    dist.destroy_process_group()


@pytest.mark.slow
@needs_named_gloo_threads
def test_gloos_thread_has_the_usual_policy_until_the_neighbour_is_known_to_have_gone(run):
    run(leave_and_return_with_a_group)


def keep_a_list(a, b, both):
    take([[a], [b]], 0)
    calls, set_mask = [], os.sched_setaffinity
    os.sched_setaffinity = lambda *arguments: calls.append(arguments) or set_mask(*arguments)
    watch()(CROWDED)
    with binding.widened() as threads:
        assert threads is None
    assert not calls


@pytest.mark.slow
def test_a_list_stays_as_given(run):
    run(keep_a_list)


def change_the_mask_while_wide(a, b, both):
    other = both - take("exclusive", 0).cpus
    with binding.widened():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(os.sched_getaffinity, [0]) == both
        os.sched_setaffinity(0, other)
    assert os.sched_getaffinity(0) == binding.allowed_cpus() == other
    with binding.widened():
        assert os.sched_getaffinity(0) == other


def test_a_mask_that_the_user_sets_on_a_wide_rank_stays(run):
    run(change_the_mask_while_wide)
