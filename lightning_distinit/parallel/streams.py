"""``SideStream``: named CUDA streams beside the one that computes."""

from contextlib import ExitStack
from typing import NamedTuple

import torch

from lightning_distinit import session
from lightning_distinit.errors import shorten
from lightning_distinit.parallel.backends import current_gpu

_HIGH_PRIORITY = -1


class _Block(NamedTuple):
    """A ``with`` block that a thread is in."""

    undo: ExitStack
    inner: torch.cuda.Stream | None
    outer: torch.cuda.Stream | None


class SideStream:
    """A high-priority CUDA stream, such as ``"load"``, ``"prefetch"`` or ``"offload"``. ``with`` selects it.

    A name has one stream per device, made on first use. All names given ``shared=True`` have the same one.
    ``device`` defaults to the GPU that is current at each use, or to the rank's GPU in a background thread
    that has chosen none. On any other device, and by default in a process that has not used CUDA, every
    method does nothing.
    """

    def __init__(self, name: str, device: torch.device | str | int | None = None, *, shared: bool = False):
        if not isinstance(name, str) or not name:
            raise ValueError(f"name={shorten(repr(name))} is no name. Pass a string such as 'prefetch'.")
        try:
            is_index = isinstance(device, int)
            self._device = None if device is None else torch.device(f"cuda:{device}" if is_index else device)
        except (RuntimeError, TypeError):
            fix = "Pass one like 'cuda:0' or 'cpu', or None for the current GPU."
            raise ValueError(f"device={shorten(repr(device))} is no device. {fix}") from None
        self._name = None if shared else name

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """torch's own object, or ``None`` off the GPU."""
        device = self._device
        # A CPU job on a machine with GPUs must not open one.
        has_used_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if not (has_used_cuda if device is None else device.type == "cuda"):
            return None
        index = None if device is None else device.index
        if not torch.cuda.is_available() or (index or 0) >= torch.cuda.device_count():
            raise ValueError(
                f"device='{device}' is not among the {torch.cuda.device_count()} GPUs that CUDA shows this"
                " process. Pass the device that the model is on."
            )
        key = self._name, current_gpu().index if index is None else index
        streams = session.current().side_streams
        if key not in streams:
            made = torch.cuda.Stream(key[1], priority=_HIGH_PRIORITY)  # type: ignore[no-untyped-call]
            streams.setdefault(key, made)  # Another thread may have been first.
        return streams[key]

    def __enter__(self) -> "SideStream":
        stream, outer = self.stream, None
        with ExitStack() as undo:
            if stream is not None:
                # torch.cuda.stream alone would open a context on the thread's earlier GPU at the end.
                undo.enter_context(torch.cuda.device(stream.device))
                outer = torch.cuda.current_stream(stream.device)
                undo.enter_context(torch.cuda.stream(stream))
            _open_blocks().append(_Block(undo.pop_all(), stream, outer))
        return self

    def __exit__(self, *exception: object) -> None:
        _open_blocks().pop().undo.close()

    def wait_stream(self, other: "SideStream | torch.cuda.Stream | None" = None) -> None:
        """Make this stream wait for the work queued so far on ``other``, by default the caller's stream."""
        if (stream := self.stream) is None:
            return
        if other is None:
            stream.wait_stream(_callers(stream))
        elif (awaited := other.stream if isinstance(other, SideStream) else other) is not None:
            stream.wait_stream(awaited)

    def record(self, *tensors: torch.Tensor) -> None:
        """Keep the memory of tensors that this stream uses from being reused before it is done with them."""
        if (stream := self.stream) is not None:
            _record(tensors, stream)

    def join(self, *tensors: torch.Tensor) -> None:
        """Make the caller's stream wait for this one, and take over the tensors that were made on it."""
        if (stream := self.stream) is not None:
            callers = _callers(stream)
            callers.wait_stream(stream)
            _record(tensors, callers)

    def synchronize(self) -> None:
        """Make the CPU wait for this stream."""
        if (stream := self.stream) is not None:
            stream.synchronize()


def _open_blocks() -> list[_Block]:
    blocks: list[_Block] = vars(session.current().per_thread).setdefault("stream_blocks", [])
    return blocks


def _callers(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """The current stream; but inside this stream's own block, where that would order nothing, the outer."""
    current = torch.cuda.current_stream(stream.device)
    for _, inner, outer in reversed(_open_blocks()):
        if inner is stream and outer is not None and current == stream:
            current = outer
    return current


def _record(tensors: tuple[torch.Tensor, ...], stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(stream)
