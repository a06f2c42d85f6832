"""Lightning's Trainer or Fabric while it is being built, and its strategy and launcher.

The setters here change our own strategy objects, and so need no undo.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

from lightning_distinit.compat.patching import patch_method


@dataclass(frozen=True)
class Construction:
    """The ``Trainer(...)`` or ``Fabric(...)`` call that is in progress."""

    package: str
    devices: object
    """As the user wrote it. A strategy gets only the resolved value, in which a default looks chosen."""
    has_environment: bool
    """Whether the user passed a cluster environment. Otherwise the one that we are handed is a guess."""
    strategy: Any
    """``None`` until Lightning has chosen it."""


def construction() -> Construction | None:
    """Lightning passes none of this to a strategy or a plugin, so it is read from the connector's frame."""
    for frame in _callers("__init__"):
        connector = frame.f_locals.get("self")
        if hasattr(connector, "_cluster_environment_flag") and "devices" in frame.f_locals:
            return Construction(
                package=re.sub(r"\.(trainer|connector)\b.*", "", frame.f_globals["__name__"]),
                devices=frame.f_locals["devices"],
                has_environment=connector._cluster_environment_flag is not None,  # type: ignore[union-attr]
                strategy=getattr(connector, "strategy", None),
            )
    return None


def given_callbacks() -> list[Any]:
    """Those of the ``Trainer(...)`` call in progress. Afterwards they look like those that Lightning adds."""
    for frame in _callers("__init__"):
        if frame.f_globals["__name__"].endswith(".trainer.trainer"):
            given = frame.f_locals.get("callbacks") or []
            return list(given) if isinstance(given, list | tuple) else [given]
    return []


def trainer_about_to_run() -> Any:
    """The Trainer that is installing its signal handlers, or ``None``.

    With a one-device strategy, that is the only time at which Lightning asks a cluster environment anything.
    """
    frame = next(_callers("register_signal_handlers"), None)
    return frame and getattr(frame.f_locals.get("self"), "trainer", None)


def timeout_of(strategy: object) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def set_timeout(strategy: Any, timeout: timedelta) -> None:
    strategy._timeout = timeout


def is_interactive(fabric: str) -> bool:
    """Whether the Lightning package with this Fabric takes the process for a notebook or a Python prompt."""
    return bool(import_module(f"{fabric}.utilities.imports")._IS_INTERACTIVE)


def start_method_of(strategy: object) -> str:
    return getattr(strategy, "_start_method", "popen")


def set_start_method(strategy: Any, method: str) -> None:
    strategy._start_method = method


def set_launcher(strategy: Any, launcher: object) -> None:
    strategy._launcher = launcher


def wrap_launch(launcher: Any, wrapper: Callable[..., Any]) -> None:
    """Have ``wrapper(launch, function, ...)`` called around each run, for which a strategy has no hook.

    Lightning tells its launchers apart by class, so the launcher must stay the object that it is.
    """
    launcher.launch = partial(wrapper, partial(type(launcher).launch, launcher))


@contextmanager
def starting_children_in(launcher: Any, folder: Path) -> Iterator[None]:
    """Lightning starts its children in the current folder, so change to ``folder`` for just that moment."""

    def start_children() -> None:
        before = Path.cwd()
        os.chdir(folder)
        try:
            type(launcher)._call_children_scripts(launcher)
        finally:
            os.chdir(before)

    with ExitStack() as undo:
        patch_method(undo, launcher, "_call_children_scripts", start_children)
        yield


def stop_watching_children(launcher: Any) -> None:
    """Lightning answers a child's non-zero exit, and Ctrl-C, with SIGKILL for all. Our monitors take over."""
    launcher.procs.clear()  # In place, because Lightning's observer thread holds this very list.


def fill_empty_wrapper(strategy: object, make_writer: Callable[[], object]) -> None:
    """Lightning would put its own writer into an ``AsyncCheckpointIO()`` that came without one."""
    wrapper: Any = getattr(strategy, "_checkpoint_io", None)
    if getattr(wrapper, "checkpoint_io", True) is None and hasattr(wrapper, "_base_checkpoint_io_configured"):
        wrapper.checkpoint_io = make_writer()


def _callers(function: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            yield frame
        frame = frame.f_back
