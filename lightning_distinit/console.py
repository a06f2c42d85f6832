"""Writes to standard error at moments when a broken or full pipe must not stop us."""

import os
import threading
from contextlib import suppress

_SECONDS_TO_WRITE = 0.5


def say(rank: int, text: str) -> None:
    write(f"[rank {rank}] lightning-distinit: {text}\n")


def write(text: str) -> None:
    """Never raises, and never waits long. What can't be written by then follows later, or is lost."""

    def write_all(data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[os.write(2, data) :]

    writer = threading.Thread(target=write_all, args=(text.encode(errors="backslashreplace"),), daemon=True)
    with suppress(RuntimeError):  # There are too many threads, or Python is exiting.
        writer.start()
        writer.join(_SECONDS_TO_WRITE)
