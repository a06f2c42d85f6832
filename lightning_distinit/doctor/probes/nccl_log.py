"""Reads the network that NCCL chose, and its warnings, which only its log reveals."""

import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_MOST_WARNINGS = 3


class NcclLog:
    """NCCL's debug log, redirected to a temporary file."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._users_level = os.environ.get("NCCL_DEBUG", "").upper()
        self._is_requested = self._users_level in ("INFO", "TRACE")

    def start(self) -> None:
        """Redirect the log. Call this before NCCL's first use, when it reads its variables."""
        with suppress(OSError):  # With no writable folder, the network stays unknown.
            descriptor, name = tempfile.mkstemp(prefix="distinit-nccl-")
            os.close(descriptor)
            self._path = Path(name)
            os.environ["NCCL_DEBUG_FILE"] = name.replace("%", "%%")
            if not self._is_requested:
                os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT")

    def network(self) -> str:
        match = re.search(r"NCCL INFO Using network (.+)", self._text())
        return match[1].strip() if match else ""

    def close(self, *, has_failed: bool) -> None:
        """Print the log if the user asked for it, or its last warnings after a failure, and delete it."""
        if self._is_requested:
            sys.stderr.write(self._text())
        elif has_failed or self._users_level == "WARN":
            warnings = [line for line in self._text().splitlines() if "NCCL WARN" in line]
            sys.stderr.write("".join(f"{line}\n" for line in warnings[-_MOST_WARNINGS:]))
        if self._path:
            self._path.unlink(missing_ok=True)

    def _text(self) -> str:
        with suppress(OSError):
            return self._path.read_text(errors="replace") if self._path else ""
        return ""
