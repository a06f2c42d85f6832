"""Packs each rank's state, and brings all of them to rank 0, which writes the checkpoint.

They travel through the group's store. A collective would hang a script that saves on rank 0 alone.
"""

import io
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightning_distinit import deadlines

#: Half of the largest value that torch's store takes.
MOST_BYTES = 4 * 1024 * 1024


def pack(state: object) -> torch.Tensor:
    """As a tensor of bytes, which loads anywhere, whatever classes or devices are inside."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return _as_tensor(zlib.compress(buffer.getbuffer()))


def unpack(packed: torch.Tensor, *, weights_only: bool | None = True) -> Any:
    data = zlib.decompress(packed.cpu().numpy().tobytes())
    options: dict[str, Any] = {"map_location": "cpu", "weights_only": weights_only}
    return torch.load(io.BytesIO(data), **options)


class RankStateExchange:
    """For the checkpoints of one run."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._missed: list[str] = []

    def gather(
        self, store: dist.Store | None, name: str, own: torch.Tensor, keep_waiting: Callable[[], bool]
    ) -> list[torch.Tensor | None]:
        """Rank 0 gets the states that are offered under the same name. Other ranks keep only their own."""
        states: list[torch.Tensor | None] = [None] * self._world_size
        states[self._rank] = own
        keys = [f"distinit/resume/{name}/{rank}" for rank in range(self._world_size)]
        if store is None or self._world_size == 1:
            return states
        if self._rank:
            store.set(keys[self._rank], own.numpy().tobytes())  # type: ignore[arg-type]
        elif self._wait_for(store, keys[1:], keep_waiting):
            states[1:] = map(_as_tensor, store.multi_get(keys[1:]))
            for key in keys[1:]:
                store.delete_key(key)
        return states

    def _wait_for(self, store: dist.Store, keys: list[str], keep_waiting: Callable[[], bool]) -> bool:
        """Ranks that never came to the last checkpoint won't come to this one either."""
        is_alone = self._missed and not store.check(self._missed)
        deadline, pause = time.monotonic() + (0 if is_alone else deadlines.RANK_STATES), 0.0005
        while not store.check(keys):
            if time.monotonic() >= deadline or not (keep_waiting() or store.check(keys)):
                self._missed = keys
                return False
            time.sleep(pause := min(0.05, pause * 1.5))
        self._missed = []
        return True


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
