"""Stands in for CUDA and NCCL. It replaces torch's native calls, so ``torch.cuda``'s own Python code runs.

It keeps the rules that torch follows with CUDA 12:

- Each thread has a current GPU, which starts as ``cuda:0``.
- Switching to a GPU makes a context there, except when ``torch.cuda.device`` switches back.
- Once the runtime has been asked anything, even by ``is_available``, a forked child can't use CUDA.
  ``device_count`` asks NVML, and is harmless.
- The GPU is one call of ``launch`` behind the host. An event can be timed only once the GPU has passed it,
  and can't be used while a graph is being captured.
- An NCCL barrier runs on the GPU that it is given, or else on the group's bound GPU, or else on one that the
  group has used, or else on the one that the global rank suggests. Here gloo carries the messages.

As a script, fake_cuda.py FOLDER leaves what ``choose`` found in the folder.
"""

import ctypes
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock
from weakref import WeakKeyDictionary

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.support.model import make_trainer

_NO_CONTEXT = 201


class _Thread(threading.local):
    def __init__(self):
        self.index = 0  # The runtime's current GPU.
        self.deferred = None  # A GPU that torch calls current, but has not switched to.
        self.has_context = False
        self.streams = {}


class Stream:
    driver = None
    _ids = count(1)

    def __init__(self, device=None, priority=0, *, stream_id=None, device_index=None, device_type=1):
        """torch passes the keywords to wrap a stream that exists."""
        if stream_id is None:
            self.driver.use(device)
            stream_id, device_index = next(self._ids), device
        self.stream_id, self.device_index, self.device_type = stream_id, device_index, device_type

    def __eq__(self, other):
        return vars(self) == vars(other)

    @property
    def device(self):
        return torch.device("cuda", self.device_index)

    def wait_stream(self, other):
        assert other.device == self.device


class Event:
    driver = None

    def __init__(self, enable_timing=False):
        self.is_timed, self.time = enable_timing, None

    def record(self, stream):
        assert not self.driver.is_capturing
        self.time = self.driver.queued_until

    def query(self):
        assert not self.driver.is_capturing
        return self.time <= self.driver.done_until

    def synchronize(self):
        self.driver.synchronize()

    def elapsed_time(self, end):
        assert self.is_timed and end.is_timed and self.query() and end.query()
        return 1e3 * (end.time - self.time)


class Driver:
    """GPUs go by their number in the machine, and ``index`` is a position in ``CUDA_VISIBLE_DEVICES``."""

    def __init__(self, takes_limit=True):
        self.visible = [int(index) for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        self.contexts, self.cpus_at_context = set(), None
        self.limits, self.takes_limit = {}, takes_limit
        self.runtime_pid = None  # The process that started the runtime.
        self.queued_until = self.done_until = 0.0  # On the GPU's clock.
        self.syncs, self.is_capturing = 0, False
        self.thread = _Thread()
        self.nccl = Nccl(self)

    def install(self):
        native = {
            "_cuda_init": self.start_runtime,
            "_cuda_getDeviceCount": self.count,
            "_cuda_getDevice": self.current_index,
            "_cuda_setDevice": self.set_device,
            "_cuda_synchronize": self.synchronize,
            "_cuda_getCurrentStream": lambda index: (self.thread.streams.get(index, 0), index, 1),
            "_cuda_setStream": self.set_stream,
            "_cuda_emptyCache": lambda: None,
            "_cuda_clearCublasWorkspaces": lambda: None,
        }
        vars(torch._C).update(native)
        vars(torch.cuda).update(
            _cudart=object(),
            _queued_calls=[],
            _device_count_nvml=lambda: len(self.visible),
            _device_count_amdsmi=lambda: len(self.visible),
            _is_in_bad_fork=lambda: self.runtime_pid not in (None, os.getpid()),
            _get_device_properties=self.properties,
            _exchange_device=self.exchange_device,
            _maybe_exchange_device=self.maybe_exchange_device,
            default_generators=[Mock() for _ in self.visible],
            Stream=Stream,
            Event=Event,
        )
        torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: self.is_capturing
        Stream.driver = Event.driver = self
        torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
        load = ctypes.CDLL
        ctypes.CDLL = lambda name, *rest, **more: (
            self if name == "libcuda.so.1" or "libamdhip64" in str(name) else load(name, *rest, **more)
        )
        self.nccl.install()
        return self

    @property
    def gpu(self):
        """This thread's current GPU."""
        return self.visible[self.current_index()]

    def start_runtime(self):
        self.runtime_pid = self.runtime_pid or os.getpid()

    def count(self):
        self.start_runtime()
        return len(self.visible)

    def properties(self, index):
        gpu = self.visible[index]
        pci = {"pci_domain_id": 0xFFF0, "pci_bus_id": gpu, "pci_device_id": 0}
        return SimpleNamespace(name=f"GPU {gpu}", uuid=f"uuid-{gpu}", major=7, minor=0, **pci)

    def current_index(self):
        return self.thread.index if self.thread.deferred is None else self.thread.deferred

    def set_device(self, index):
        """As in torch 2.6, a GPU that is current already gets no context."""
        torch.cuda.init()
        self.thread.deferred = None
        if index != self.thread.index:
            self._switch(index)

    def exchange_device(self, index):
        torch.cuda.init()
        before = self.current_index()
        if self.thread.deferred is not None or index != before:
            self._switch(index)
        return before

    def maybe_exchange_device(self, index):
        before = self.thread.index
        if index != before and self.visible[index] in self.contexts:
            self._switch(index)
        elif index != before:
            self.thread.deferred = index
        return before

    def use_current(self):
        self._switch(self.current_index())

    def launch(self, seconds):
        self.done_until, self.queued_until = self.queued_until, self.queued_until + seconds

    def synchronize(self):
        self.use_current()
        self.syncs, self.done_until = self.syncs + 1, self.queued_until

    def use(self, index):
        """Work on a GPU, as an operation on one of its tensors does."""
        with torch.cuda.device(index):
            self.use_current()

    def set_stream(self, stream_id, device_index, device_type):
        if device_index != self.current_index():
            self.set_device(device_index)
        self.thread.streams[device_index] = stream_id

    def _switch(self, index):
        if index >= len(self.visible):
            raise RuntimeError("CUDA error: invalid device ordinal")
        self.thread.index, self.thread.deferred, self.thread.has_context = index, None, True
        self.contexts.add(self.visible[index])
        self.cpus_at_context = self.cpus_at_context or sorted(os.sched_getaffinity(0))

    def cuCtxSetLimit(self, limit, value):
        if not self.thread.has_context:
            return _NO_CONTEXT
        if self.takes_limit and limit == 5:
            self.limits[self.visible[self.thread.index]] = value.value
        return 0

    def cuCtxGetLimit(self, pointer, limit):
        if not self.thread.has_context:
            return _NO_CONTEXT
        pointer._obj.value = self.limits.get(self.visible[self.thread.index], 64)
        return 0

    def hipDeviceGetPCIBusId(self, text, length, index):
        text.value = f"fff0:{self.visible[index]:02X}:00.0".encode()[: length - 1]
        return 0


class Nccl:
    """Makes a gloo group wherever an NCCL group is asked for, and notes which GPUs NCCL would have used."""

    def __init__(self, driver):
        self.driver = driver
        self.device_ids = []  # What each call of init_process_group passed.
        self.variables = []  # The TORCH_NCCL_ variables that were set at those calls.
        self.backend, self.bound, self.used = None, None, WeakKeyDictionary()
        self.real = SimpleNamespace(**vars(dist))

    def install(self):
        dist.is_nccl_available = lambda: True
        for name in ("init_process_group", "new_group", "barrier", "all_gather_object"):
            setattr(dist, name, getattr(self, name))
        dist.get_backend = lambda group=None: self.backend
        dist.get_backend_config = lambda group=None: (
            "cuda:nccl" if self.backend == "nccl" else self.real.get_backend_config(group)
        )

    def init_process_group(self, backend, *args, device_id=None, **kwargs):
        self.device_ids.append(device_id and str(device_id))
        self.variables += [name for name in os.environ if name.startswith("TORCH_NCCL_")]
        self.real.init_process_group("gloo", *args, **kwargs)
        self.backend, self.bound = backend, device_id
        dist.group.WORLD.bound_device_id = device_id
        if device_id:
            self.run_on(device_id.index)

    def new_group(self, *args, device_id=None, **kwargs):
        assert device_id == self.bound
        return self.real.new_group(*args, **kwargs)

    def barrier(self, group=None, device_ids=None):
        group = group or dist.group.WORLD
        bound = [self.bound.index] if self.bound else []
        guess = dist.get_rank() % len(self.driver.visible)
        self.run_on((device_ids or bound or sorted(self.used.get(group, ())) or [guess])[0], group)
        distributed_c10d.all_reduce(torch.zeros(1), group=group)

    def all_gather_object(self, objects, own):
        if self.backend == "nccl":
            self.run_on(torch.cuda.current_device())
        self.real.all_gather_object(objects, own)

    def run_on(self, index, group=None):
        if self.backend != "nccl":
            return
        if self.bound and self.bound.index != index:
            raise RuntimeError(f"Tensor found on device cuda:{index} but backend constrained to {self.bound}")
        self.driver.use(index)
        self.used.setdefault(group or dist.group.WORLD, set()).add(index)


def in_thread(function):
    """What ``function`` returns in a new thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def choose(arguments=None, takes_limit=True, failure=None):
    """Set up as far as the model, which would need a real GPU, or raise ``failure`` there."""
    driver = Driver(takes_limit).install()
    trainer = make_trainer(accelerator="cuda", **(arguments or {}))
    trainer.strategy.setup_environment()
    trainer.strategy.barrier()
    if failure is not None:
        trainer.strategy.on_exception(failure)
        raise failure
    return {
        "rank": trainer.global_rank,
        "device": str(trainer.strategy.root_device),
        "gpu": driver.gpu,
        "contexts": sorted(driver.contexts),
        "limits": driver.limits,
        "cpus_at_context": driver.cpus_at_context,
    }


if __name__ == "__main__":
    found = choose()
    Path(sys.argv[1], f"{found['rank']}.json").write_text(json.dumps(found))
