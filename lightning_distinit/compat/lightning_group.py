"""Lightning's own call of ``init_process_group``, and the settings from which its strategies make groups."""

import atexit
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_side_effects(fabric_package: str) -> Iterator[None]:
    """Take back two things that Lightning does along with that call. It has no switch for either.

    It registers an exit handler that destroys the group with no deadline, and would run before ours. And it
    overwrites the address variables, which would then look like the user's choice to a later run.
    """
    before = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(before)
        module = sys.modules.get(f"{fabric_package}.utilities.distributed")
        if handler := getattr(module, "_destroy_dist_connection", None):
            atexit.unregister(handler)


def fsdp_arguments(strategy: object) -> Mapping[str, Any] | None:
    """What an ``FSDPStrategy`` will pass on to torch. Only the Trainer's has a public name for it."""
    arguments: Mapping[str, Any] | None = getattr(strategy, "_fsdp_kwargs", getattr(strategy, "kwargs", None))
    return arguments
