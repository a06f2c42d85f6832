"""How steps are timed. The GPU here is a clock that the test sets."""

import gc
import weakref
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_distinit.monitor.step_timer import DATA, StepTimer
from tests.support.forked import values
from tests.support.gpu_waits import OnGpu


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(queued=0, reached=0, error=None)  # In milliseconds of work.

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = gpu.queued

        def query(self):
            if gpu.error:
                raise gpu.error
            return self.at <= gpu.reached

        def elapsed_time(self, end):
            assert end.query()
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return gpu


def new_timer(undo, sent):
    return StepTimer(undo, memoryview(bytearray(8)).cast("q"), sent.append)


def times_of_a_run(gpu, **at_the_end):
    optimizer, sent = torch.optim.SGD([torch.zeros(1).as_subclass(OnGpu)]), []
    with ExitStack() as undo:
        timer = new_timer(undo, sent)
        for _ in range(10):
            with timer.during(DATA):
                gpu.queued += 2
            gpu.queued += 5
            optimizer.step()
        vars(gpu).update(at_the_end)
        timer.end_run()
    (times,) = sent
    assert times.is_last
    return times.data, times.computing, times.waiting


def test_steps_have_the_gpus_times(gpu):
    assert times_of_a_run(gpu, reached=70) == ((2000,), (5000,), (0,))


def test_the_end_of_a_run_does_not_wait_for_the_gpu(gpu):
    assert times_of_a_run(gpu, reached=69) == ((), (), ())


def test_the_end_of_a_run_does_not_repeat_an_error_of_the_gpus(gpu):
    assert times_of_a_run(gpu, error=RuntimeError("CUDA error: device-side assert triggered")) == ((), (), ())


def train_and_drop(model, **options):
    """Its last step is one that is timed. Returns whether it was freed, and its time for waiting."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with ExitStack() as undo:
        timer = new_timer(undo, sent := [])
        model = DistributedDataParallel(model, **options)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            model(torch.rand(4, 2)).sum().backward()
            optimizer.step()
        dropped = weakref.ref(model)
        del model
        gc.collect()
        is_freed = dropped() is None
        timer.end_run()
    return is_freed, sent[0].waiting[0]


def test_a_model_that_the_script_drops_is_freed():
    ((is_freed, _),) = values(train_and_drop, [{}], torch.nn.BatchNorm1d(2))
    assert is_freed


def test_the_wait_for_gradients_is_timed_on_a_rank_that_leaves_the_first_parameter_unused():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    model.unused = torch.nn.Parameter(torch.ones(1))
    ((_, waiting),) = values(partial(train_and_drop, find_unused_parameters=True), [{}], model)
    assert waiting > 0
