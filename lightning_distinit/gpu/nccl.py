"""Sets NCCL's defaults and explains its errors."""

from collections.abc import MutableMapping

_ERROR_HANDLING = ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT")
_HIDDEN_GPUS = (
    "Slurm hid this node's other GPUs from this rank, and NCCL often can't reach a GPU that it can't see."
    " Add --gpu-bind=none to srun, or ask for GPUs with --gpus-per-node."
)


def set_defaults(environ: MutableMapping[str, str]) -> None:
    """Make an NCCL error end the process. The two settings override each other, so set both or neither."""
    if not any(f"{prefix}NCCL_{name}" in environ for prefix in ("TORCH_", "") for name in _ERROR_HANDLING):
        # Mode 3 aborts no communicator: an aborted collective returns a wrong value with no error.
        environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
        environ["TORCH_NCCL_BLOCKING_WAIT"] = "0"


def explain_hidden_gpus(error: BaseException) -> None:
    """If the error comes from NCCL, append its likely cause to the message."""
    text = error.args[0] if error.args else None
    if isinstance(text, str) and "nccl" in text.lower() and _HIDDEN_GPUS not in text:
        error.args = (f"{text}\n{_HIDDEN_GPUS}", *error.args[1:])
