"""Writes local checkpoints atomically."""

import os
import zlib
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


class AtomicWriteMixin:
    """For ``TorchCheckpointIO``, which writes to ``TMPDIR`` and then copies if that is another filesystem."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        filesystem, name = url_to_fs(str(path))
        if storage_options is not None or not isinstance(filesystem, LocalFileSystem):
            super().save_checkpoint(checkpoint, path, storage_options)  # type: ignore[misc]
            return
        target = Path(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Lightning finds checkpoints by parts of their names, so this one shares none.
        prefix = f".{zlib.crc32(os.fsencode(target.name)):08x}"
        partial = target.with_name(f"{prefix}-{os.urandom(4).hex()}.partial")
        try:
            with partial.open("xb") as file:
                torch.save(checkpoint, file)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        _remove_abandoned(target, prefix)


def _remove_abandoned(target: Path, prefix: str) -> None:
    """What a killed write of this checkpoint left. One that is still being written is newer than a minute."""
    for partial in target.parent.glob(f"{prefix}-*.partial"):
        try:
            if partial.stat().st_mtime < target.stat().st_mtime - 60:
                partial.unlink()
        except OSError:
            continue
