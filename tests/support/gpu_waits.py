"""Counts the calls that would wait for a GPU, in a job that runs on CPUs."""

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

WAITS = []
_READS = {"item", "tolist", "cpu", "__float__", "__bool__", "__repr__", "__format__"}


class OnGpu(torch.Tensor):
    """Stands for a CUDA tensor, as does every result that is computed from it."""

    is_cuda = True

    def __deepcopy__(self, memo):
        return self.clone()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, result = function.__name__, super().__torch_function__(function, types, args, kwargs)
        is_copy_to_host = name == "to" and "cpu" in args[1:2]
        if name in _READS or (is_copy_to_host and not (kwargs or {}).get("non_blocking")):
            WAITS.append(name)
        return result.as_subclass(torch.Tensor) if is_copy_to_host or name == "cpu" else result


class MakingOnGpu(TorchFunctionMode):
    """Lets factories take ``device="cuda"``. One that copies its data from the host waits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") != torch.device("cuda"):
            return function(*args, **kwargs or {})
        if function in (torch.tensor, torch.as_tensor):
            WAITS.append(function.__name__)
        return function(*args, **kwargs | {"device": "cpu"}).as_subclass(OnGpu)


class Event:
    """The GPU reaches it after it has been asked once."""

    def record(self, stream):
        self.answers = iter([False])

    def query(self):
        return next(self.answers, True)


def pretend():
    """For the rest of this process. With NCCL, reading what a broadcast has brought waits for the GPU."""
    broadcast = dist.broadcast
    dist.broadcast = dist.distributed_c10d.broadcast = lambda *args, **kwargs: (
        WAITS.append("broadcast"),
        broadcast(*args, **kwargs),
    )[1]
    torch.cuda.Event, torch.cuda.current_stream = Event, lambda device: None
    MakingOnGpu().__enter__()
