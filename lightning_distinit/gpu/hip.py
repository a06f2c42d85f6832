"""Asks AMD's HIP runtime where a GPU is. Before 2.8, torch doesn't say."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path


def pci_id(index: int) -> str | None:
    """The PCI id of ``cuda:index`` as sysfs writes it, or of a partition's parent."""
    with suppress(OSError, AttributeError):
        # Use the copy that torch has loaded. Another may be installed, and would start a second runtime.
        loaded = re.search(r"/.*libamdhip64.*", Path("/proc/self/maps").read_text(errors="replace"))
        text = ctypes.create_string_buffer(32)
        if loaded and ctypes.CDLL(loaded[0]).hipDeviceGetPCIBusId(text, len(text), index) == 0:
            return text.value.decode().lower().partition(".")[0] + ".0"
    return None
