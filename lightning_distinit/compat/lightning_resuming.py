"""Changes which checkpoint a Trainer starts from. Each patch changes one Trainer, not its class."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from lightning_distinit.compat.patching import patch, patch_method


@dataclass
class Resuming:
    """What the script has asked for. It is known before the ranks join, and ``path`` is loaded later."""

    path: Any = None
    is_hpc: bool = False
    """Whether the script passed ``ckpt_path="hpc"`` to ``fit``."""
    hpc_path: str | None = None
    """The ``hpc_ckpt_*`` that Lightning would have loaded by itself."""
    load_options: dict[str, Any] = field(default_factory=dict)
    """The ``weights_only`` of this call, if it has one."""


def take_over(undo: ExitStack, trainer: Any, *, hides_hpc_files: bool) -> Resuming | None:
    """Have the Trainer start from the result's ``path``. Returns ``None`` if the patch can't be made.

    Lightning refuses ``ckpt_path="hpc"`` until there is such a file. Under Slurm, and with no ``ckpt_path``,
    it loads any ``hpc_ckpt_*`` that it finds, even another job's, which ``hides_hpc_files`` prevents.
    """
    connector: Any = getattr(trainer, "_checkpoint_connector", None)
    needed = ("_select_ckpt_path", "_hpc_resume_path", "resume_start")
    if not (all(hasattr(type(connector), name) for name in needed) and hasattr(trainer, "_run")):
        return None
    module, resuming = sys.modules[type(connector).__module__], Resuming()
    select, start, run = connector._select_ckpt_path, connector.resume_start, trainer._run
    until_loaded = undo.enter_context(ExitStack())

    def select_path(state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        resuming.is_hpc = ckpt_path == "hpc" and state_fn == "fit"
        if resuming.is_hpc and not connector._hpc_resume_path:
            return None
        with ExitStack() as meanwhile:
            if hides_hpc_files:
                is_open = ckpt_path is None and not getattr(connector, "_user_managed", False)
                if is_open and module.SLURMEnvironment.detect():
                    resuming.hpc_path = connector._hpc_resume_path
                patch(meanwhile, module, "SLURMEnvironment", SimpleNamespace(detect=lambda: False))
            return select(state_fn, ckpt_path, *args, **kwargs)

    def run_from_choice(model: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
        def start_from_choice(path: Any = None, **options: Any) -> None:
            if path is ckpt_path:  # Callbacks may restore other checkpoints, before or after.
                until_loaded.close()
                # Lightning forgets weights_only for a sharded strategy.
                path, options = resuming.path, options | resuming.load_options
            start(path, **options)

        resuming.path = ckpt_path
        if kwargs.get("weights_only") is not None:
            resuming.load_options = {"weights_only": kwargs["weights_only"]}
        patch_method(until_loaded, connector, "resume_start", start_from_choice)
        return run(model, ckpt_path=ckpt_path, **kwargs)

    patch_method(until_loaded, connector, "_select_ckpt_path", select_path)
    patch_method(until_loaded, trainer, "_run", run_from_choice)
    return resuming
