"""Chooses NCCL's defaults and explains its errors."""

from collections.abc import Mapping

_ERROR_HANDLING = ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT")
_HIDDEN_GPUS = (
    "Slurm hid this node's other GPUs from this rank, and NCCL often can't reach a GPU that it can't see."
    " Add --gpu-bind=none to srun, or ask for GPUs with --gpus-per-node."
)


def defaults(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make an error end the process. They override each other: set both or neither."""
    if any(f"{prefix}NCCL_{name}" in environ for prefix in ("TORCH_", "") for name in _ERROR_HANDLING):
        return {}
    # Mode 3 aborts no communicator: an aborted collective returns a wrong value with no error.
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3", "TORCH_NCCL_BLOCKING_WAIT": "0"}


def explain_hidden_gpus(error: BaseException) -> None:
    """Add the likely cause to an error of NCCL's, where it will be printed."""
    text = error.args[0] if error.args else None
    if isinstance(text, str) and "nccl" in text.lower() and _HIDDEN_GPUS not in text:
        error.args = (f"{text}\n{_HIDDEN_GPUS}", *error.args[1:])
