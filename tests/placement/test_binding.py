"""Real processes on this kernel. Each script starts on two cores, ``A`` and ``B``, and asserts for itself."""

import os
import sys
from textwrap import dedent

import pytest

from tests.support import processes

PRELUDE = """
import os, subprocess, sys, threading
from pathlib import Path

A, B = map(int, sys.argv[1:])
BOTH = frozenset({A, B})
if __name__ == "__main__":
    os.sched_setaffinity(0, BOTH)

from lightning_distinit.placement import Placed, RankResources, allowed_cpus, place, prepare_loader, release

def masks():
    return {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}

def childs_mask():
    code = "import os; print(*os.sched_getaffinity(0))"
    return set(map(int, subprocess.check_output([sys.executable, "-c", code]).split()))

def start_thread():
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    return thread.native_id

def take(affinity, index, ranks=2, gpu=None):
    seats = [RankResources(rank, gpu, allowed_cpus()) for rank in range(ranks)]
    return place(affinity, seats, index, launcher="none")
"""


@pytest.fixture
def run(two_cores, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "KMP_"))]:
        monkeypatch.delenv(name)

    def run(script, **variables):
        (tmp_path / "script.py").write_text(PRELUDE + dedent(script))
        finished = processes.run([sys.executable, tmp_path / "script.py", *two_cores], variables)
        assert finished.status == 0, finished.output

    return run


def test_all_threads_are_bound_and_children_get_everything_back_after_release(run):
    run("""
        start_thread()
        placed = take("exclusive", 1)
        assert len(placed.cpus) == placed.threads == 1 and not placed.notices, placed
        assert masks() == {placed.cpus} and childs_mask() == placed.cpus
        assert allowed_cpus() == BOTH
        assert take("exclusive", 0).cpus == BOTH - placed.cpus
        release()
        assert masks() == {BOTH} and childs_mask() == BOTH
        assert "torch" not in sys.modules
    """)


def test_placing_again_changes_nothing_not_even_a_thread_that_has_moved_itself(run):
    run("""
        thread = start_thread()
        placed = take([[A], [B]], 0)
        os.sched_setaffinity(thread, {B})
        assert take([[A], [B]], 0) == placed
        assert os.sched_getaffinity(thread) == {B}
    """)


def test_a_mask_that_the_user_sets_later_is_the_new_limit(run):
    run("""
        take([[A], [B]], 0)
        os.sched_setaffinity(0, {B})
        assert take("exclusive", 0, ranks=1).cpus == allowed_cpus() == {B}
        release()
        assert masks() == {frozenset({B})}
    """)


def test_none_changes_nothing_and_neither_does_a_wrong_list(run):
    run("""
        maps = Path("/proc/self/numa_maps")
        policy = lambda: maps.exists() and "prefer" in maps.read_text()
        before = policy()
        assert take(None, 0) == Placed(BOTH, (), None, ())
        for wrong, message in [([[A], [B, 9999]], "affinity[1] names CPU 9999"), ([[A]], "1 of the 2 ranks")]:
            try:
                take(wrong, 0)
            except ValueError as error:
                assert message in str(error), error
            else:
                raise AssertionError(wrong)
        assert masks() == {BOTH} and policy() == before
    """)


def test_a_gpu_that_cannot_be_found_gets_one_notice_and_a_share_all_the_same(run):
    run("""
        for gpu in "", "ffff:ff:1f.7":
            first, second = take("exclusive", 0, gpu=gpu), take("exclusive", 1, gpu=gpu)
            assert first.notices == second.notices and len(first.notices) == 1, first
            assert {first.cpus, second.cpus} == {frozenset({A}), frozenset({B})}
    """)


def test_a_mask_that_the_kernel_refuses_is_a_notice(run):
    run("""
        placed = place("exclusive", [RankResources(0, None, frozenset({16000}))], 0, launcher="none")
        assert (placed.cpus, placed.threads) == (BOTH, None) and masks() == {BOTH}
        assert "Could not bind" in placed.notices[0] and "affinity=None" in placed.notices[0]
    """)


def test_off_linux_nothing_happens_and_nothing_is_said(run):
    run("""
        del os.sched_getaffinity, os.sched_setaffinity
        assert take("exclusive", 0) == take([[0], [1]], 0) == Placed(frozenset(), (), None, ())
        release()
    """)


def test_open_mpis_one_core_gets_a_warning_unless_its_binding_is_off(run):
    run("""
        os.sched_setaffinity(0, {B})
        seats = [RankResources(0, None, frozenset({A})), RankResources(1, None, allowed_cpus())]
        placed = place("exclusive", seats, 1, launcher="openmpi")
        assert placed.cpus == {B} and "--bind-to none" in placed.notices[0]
        os.environ["OMPI_MCA_hwloc_base_binding_policy"] = "none"
        assert not place("exclusive", seats, 1, launcher="openmpi").notices
    """)


def test_the_mask_that_openmp_shrank_is_recovered_with_a_warning(run):
    run(
        """
        import torch
        release(from_openmp=False)
        assert len(os.sched_getaffinity(0)) == 1
        assert allowed_cpus() == BOTH
        release()
        assert childs_mask() == BOTH
        placed = take([[A], [B]], 1)
        assert masks() == {frozenset({B})} and "unset OMP_PROC_BIND" in placed.notices[0]
        """,
        OMP_PROC_BIND="true",
    )


def test_loader_workers_use_free_cores_keep_off_other_ranks_and_still_run_the_users_function(run):
    run("""
        from torch.utils.data import DataLoader

        def start(worker):
            os.environ["STARTED"] = os.environ.get("STARTED", "") + "once"

        def report(batch):
            return masks(), os.environ.get("STARTED")

        def workers(loader):
            prepare_loader(loader)
            prepare_loader(loader)
            return list(loader)

        if __name__ == "__main__":
            options = {"num_workers": 1, "collate_fn": report, "worker_init_fn": start}
            for method in "fork", "spawn":
                loader = DataLoader([0], multiprocessing_context=method, **options)
                take([[A], [B]], 0)
                assert workers(loader) == [({frozenset({A})}, "once")]
                take([[A]], 0, ranks=1)
                assert workers(loader) == [({BOTH}, "once")]
                assert masks() == {frozenset({A})}
            prepare_loader([loader])
            release()
            prepare_loader(loader)
            assert loader.worker_init_fn is start
    """)


def test_the_forked_workers_of_any_loader_use_free_cores_and_keep_off_other_ranks(run):
    run("""
        import multiprocessing

        def workers_mask():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(os.sched_getaffinity, [0])

        take([[A], [B]], 0)
        assert workers_mask() == {A}
        take([[A]], 0, ranks=1)
        assert workers_mask() == BOTH and masks() == {frozenset({A})}
        os.sched_setaffinity(0, {B})
        assert workers_mask() == {B}
    """)
