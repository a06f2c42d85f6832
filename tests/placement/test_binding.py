"""Real processes on this kernel. Each script starts on two cores, ``a`` and ``b``, and asserts for itself."""

import multiprocessing
import os
import posix
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lightning_distinit import session
from lightning_distinit.placement.binding import Placement
from lightning_distinit.placement.planner import RankResources

binding = session.current().binding


def masks():
    """The real ones, even while ``os`` is patched."""
    return {frozenset(posix.sched_getaffinity(int(task.name))) for task in Path("/proc/self/task").iterdir()}


def childs_mask():
    code = "import os; print(*os.sched_getaffinity(0))"
    return set(map(int, subprocess.check_output([sys.executable, "-c", code]).split()))


def start_thread():
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
    return thread.native_id


def take(affinity, index, count=2, gpu=None):
    ranks = [RankResources(rank, gpu, binding.allowed_cpus()) for rank in range(count)]
    return binding.bind(affinity, ranks, index, "none")


def note_start(worker):
    os.environ["STARTED"] = os.environ.get("STARTED", "") + "once"


def report(batch):
    return masks(), os.environ.get("STARTED")


def bind_and_release(a, b, both):
    start_thread()
    placed = take("exclusive", 1)
    assert len(placed.cpus) == placed.threads == 1 and not placed.notices, placed
    assert masks() == {placed.cpus} and childs_mask() == placed.cpus
    assert binding.allowed_cpus() == both
    assert take("exclusive", 0).cpus == both - placed.cpus
    binding.release()
    assert masks() == {both} and childs_mask() == both
    assert "torch" not in sys.modules


def test_all_threads_are_bound_and_children_get_everything_back_after_release(run):
    run(bind_and_release)


def bind_twice(a, b, both):
    thread = start_thread()
    placed = take([[a], [b]], 0)
    os.sched_setaffinity(thread, {b})
    assert take([[a], [b]], 0) == placed
    assert os.sched_getaffinity(thread) == {b}


def test_placing_again_changes_nothing_not_even_a_thread_that_has_moved_itself(run):
    run(bind_twice)


def change_the_mask(a, b, both):
    take([[a], [b]], 0)
    os.sched_setaffinity(0, {b})
    assert take("exclusive", 0, count=1).cpus == binding.allowed_cpus() == {b}
    binding.release()
    assert masks() == {frozenset({b})}


def test_a_mask_that_the_user_sets_later_is_the_new_limit(run):
    run(change_the_mask)


def bind_to_nothing(a, b, both):
    maps = Path("/proc/self/numa_maps")

    def policy():
        return maps.exists() and "prefer" in maps.read_text()

    before = policy()
    assert take(None, 0) == Placement(both, (), None, ())
    for wrong, message in [([[a], [b, 9999]], "affinity[1] names CPU 9999"), ([[a]], "1 of the 2 ranks")]:
        try:
            take(wrong, 0)
        except ValueError as error:
            assert message in str(error), error
        else:
            raise AssertionError(wrong)
    assert masks() == {both} and policy() == before


def test_none_changes_nothing_and_neither_does_a_wrong_list(run):
    run(bind_to_nothing)


def bind_beside_an_unknown_gpu(a, b, both):
    for gpu in "", "ffff:ff:1f.7":
        first, second = take("exclusive", 0, gpu=gpu), take("exclusive", 1, gpu=gpu)
        assert first.notices == second.notices and len(first.notices) == 1, first
        assert {first.cpus, second.cpus} == {frozenset({a}), frozenset({b})}


def test_a_gpu_that_cannot_be_found_gets_one_notice_and_cores_all_the_same(run):
    run(bind_beside_an_unknown_gpu)


def bind_to_a_missing_cpu(a, b, both):
    placed = binding.bind("exclusive", [RankResources(0, None, frozenset({16000}))], 0, launcher="none")
    assert (placed.cpus, placed.threads) == (both, None) and masks() == {both}
    assert "Could not bind" in placed.notices[0] and "affinity=None" in placed.notices[0]


def test_a_mask_that_the_kernel_refuses_is_a_notice(run):
    run(bind_to_a_missing_cpu)


def bind_off_linux(a, b, both):
    del os.sched_getaffinity, os.sched_setaffinity
    assert take("exclusive", 0) == take([[0], [1]], 0) == Placement(frozenset(), (), None, ())
    binding.release()


def test_off_linux_nothing_happens_and_nothing_is_said(run):
    run(bind_off_linux)


def bind_under_open_mpi(a, b, both):
    os.sched_setaffinity(0, {b})
    ranks = [RankResources(0, None, frozenset({a})), RankResources(1, None, binding.allowed_cpus())]
    placed = binding.bind("exclusive", ranks, 1, launcher="openmpi")
    assert placed.cpus == {b} and "--bind-to none" in placed.notices[0]
    os.environ.update(OMPI_MCA_hwloc_base_binding_policy="none")
    assert not binding.bind("exclusive", ranks, 1, launcher="openmpi").notices


def test_open_mpis_one_core_gets_a_warning_unless_its_binding_is_off(run):
    run(bind_under_open_mpi)


def bind_under_openmp(a, b, both):
    import torch  # noqa: F401  # Its OpenMP binds the main thread.

    binding.release(from_openmp=False)
    assert len(os.sched_getaffinity(0)) == 1
    assert binding.allowed_cpus() == both
    binding.release()
    assert childs_mask() == both
    placed = take([[a], [b]], 1)
    assert masks() == {frozenset({b})} and "unset OMP_PROC_BIND" in placed.notices[0]


def test_the_mask_that_openmp_shrank_is_recovered_with_a_warning(run):
    run(bind_under_openmp, OMP_PROC_BIND="true")


def start_loader_workers(a, b, both):
    from torch.utils.data import DataLoader

    from lightning_distinit.placement.loader import bind_workers

    def workers(loader):
        bind_workers(loader, binding.worker_cpus())
        bind_workers(loader, binding.worker_cpus())
        return list(loader)

    options = {"num_workers": 1, "collate_fn": report, "worker_init_fn": note_start}
    for method in "fork", "spawn":
        loader = DataLoader([0], multiprocessing_context=method, **options)
        take([[a], [b]], 0)
        assert workers(loader) == [({frozenset({a})}, "once")]
        take([[a]], 0, count=1)
        assert workers(loader) == [({both}, "once")]
        assert masks() == {frozenset({a})}
    bind_workers([loader], binding.worker_cpus())
    binding.release()
    bind_workers(loader, binding.worker_cpus())
    assert loader.worker_init_fn is note_start


@pytest.mark.slow
def test_loader_workers_use_free_cores_keep_off_other_ranks_and_still_run_the_users_function(run):
    run(start_loader_workers)


def fork_workers(a, b, both):
    def workers_mask():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(os.sched_getaffinity, [0])

    take([[a], [b]], 0)
    assert workers_mask() == {a}
    take([[a]], 0, count=1)
    assert workers_mask() == both and masks() == {frozenset({a})}
    os.sched_setaffinity(0, {b})
    assert workers_mask() == {b}


def test_the_forked_workers_of_any_loader_use_free_cores_and_keep_off_other_ranks(run):
    run(fork_workers)
