"""Sends objects through a process group, so that one rank's bad argument is an error on all of them.

Like torch's own object collectives, each takes two rounds: sizes, then bytes. Here the first also says what
each rank means to do and whether it can, so that nobody waits in the second for a rank that has raised.
"""

import pickle
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_distinit.errors import shorten
from lightning_distinit.integers import check_index
from lightning_distinit.parallel.backends import message_device
from lightning_distinit.parallel.pickling import pickled
from lightning_distinit.parallel.world import Place

_Object = TypeVar("_Object")
#: Each call, and its argument that names a rank.
_ROOTS = {"broadcast": "src", "gather": "dst", "all_gather": ""}
_CALLS = tuple(_ROOTS)


@dataclass(frozen=True)
class Transport:
    """The object collectives of one process group, as called by this rank."""

    group: dist.ProcessGroup | None
    place: Place

    def barrier(self) -> None:
        device = message_device(self.group)
        # Without a device, NCCL guesses one from the rank, which may be another rank's.
        dist.barrier(self.group, device_ids=None if device.type == "cpu" else [device.index])

    # Gloo writes to tensors from its own threads, which torch forbids for inference-mode tensors.
    @torch.inference_mode(False)
    def broadcast(self, obj: _Object, src: int) -> _Object:
        message, src = self._prepare("broadcast", obj, src)
        dist.broadcast(message, group=self.group, group_src=src)
        return obj if self.place.rank == src else pickle.loads(_bytes_of(message))

    @torch.inference_mode(False)
    def all_gather(self, obj: _Object) -> list[_Object]:
        message, _ = self._prepare("all_gather", obj, 0)
        rows = message.new_empty(self.place.size, len(message))
        dist.all_gather(list(rows), message, self.group)
        return self._objects_in(rows, obj)

    @torch.inference_mode(False)
    def gather(self, obj: _Object, dst: int) -> list[_Object] | None:
        message, dst = self._prepare("gather", obj, dst)
        if self.place.rank != dst:
            dist.gather(message, group=self.group, group_dst=dst)
            return None
        rows = message.new_empty(self.place.size, len(message))
        dist.gather(message, list(rows), group=self.group, group_dst=dst)
        return self._objects_in(rows, obj)

    def _prepare(self, call: str, obj: object, root: int) -> tuple[torch.Tensor, int]:
        """The first round. Returns this rank's bytes, padded to the longest, and the checked ``root``."""
        rank, size = self.place
        data, error, intent = b"", None, 0
        try:
            root = check_index(_ROOTS[call], root, size, f"a rank of this group of {size}")
            intent = _CALLS.index(call) * size + root
            if call != "broadcast" or rank == root:
                data = _pickled_or_error(obj)
        except (TypeError, ValueError) as found:
            error = found
        device = message_device(self.group)
        # Negating a value turns the MAX reduction into a MIN.
        header = torch.tensor([len(data), intent, -intent, -rank if error else -size], device=device)
        dist.all_reduce(header, dist.ReduceOp.MAX, self.group)
        length, most, least, failed = map(abs, header.tolist())
        if failed < size:
            text = f"{call}() on rank {dist.get_rank()}: {error}"
            raise self.broadcast((type(error) if error else ValueError)(text), failed) from error
        if most != least:
            raise RuntimeError(
                f"Some ranks of the group called {self._describe(least)} while others called"
                f" {self._describe(most)}. All must make the same calls, in the same order."
            )
        return torch.frombuffer(bytearray(data).ljust(length), dtype=torch.uint8).to(device), root

    def _describe(self, intent: int) -> str:
        number, root = divmod(intent, self.place.size)
        call = _CALLS[number] if number < len(_CALLS) else "another collective"
        return f"{call}({_ROOTS[call]}={root})" if _ROOTS.get(call) else call

    def _objects_in(self, rows: torch.Tensor, own: object) -> list[Any]:
        """Unpickle one object from each row. Pickle stops at an object's end, so it ignores the padding."""
        data, (count, length) = _bytes_of(rows), rows.shape
        return [
            own if rank == self.place.rank else pickle.loads(data[rank * length : (rank + 1) * length])
            for rank in range(count)
        ]


def _pickled_or_error(obj: object) -> bytes:
    try:
        return pickled(obj)
    except Exception as error:
        raise TypeError(
            f"obj, a {type(obj).__name__}, can't be pickled ({shorten(str(error), 200)}). Send only its data."
        ) from error


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Copy a tensor's bytes to the host without NumPy, which is optional."""
    data = bytearray(tensor.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor.flatten())
    return memoryview(data)
