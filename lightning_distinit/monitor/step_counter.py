"""The rank's present step, in memory that it shares with its monitor, which may have to speak for it."""

import mmap
import os
import tempfile
from typing import IO

UNKNOWN = -1
_BYTES = 8


def new_step_file() -> IO[bytes]:
    has_memfd = hasattr(os, "memfd_create")  # Some of conda's builds of Python lack it.
    file = os.fdopen(os.memfd_create("distinit-step"), "r+b") if has_memfd else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(UNKNOWN.to_bytes(_BYTES, "little", signed=True))
    file.flush()
    return file


def map_step(descriptor: int) -> memoryview:
    """An array of one integer."""
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")
