"""How Lightning's strategies and writers save, which they don't say in public."""

from concurrent.futures import Future
from contextlib import suppress
from typing import Any


def saves_shards(strategy: object) -> bool:
    """Whether an FSDP or model-parallel strategy writes a folder, and not one file."""
    is_fsdp_sharded = getattr(strategy, "_state_dict_type", None) == "sharded"
    return is_fsdp_sharded or bool(getattr(strategy, "_save_distributed_checkpoint", False))


def pending_writes(writer: Any) -> Future[Any] | None:
    """Done once an ``AsyncCheckpointIO``, in any wrappers, has written all that it has been given so far."""
    while writer is not None:
        if executor := getattr(writer, "_executor", None):
            with suppress(RuntimeError):  # Lightning 2.4 keeps an executor that it has shut down.
                future: Future[Any] = executor.submit(lambda: None)  # Its one thread takes tasks in order.
                return future
        writer = getattr(writer, "checkpoint_io", None)
    return None
