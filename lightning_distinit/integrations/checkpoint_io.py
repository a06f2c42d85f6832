"""Writes local checkpoints atomically: under a hidden name, then to the disk, then under their own name."""

import errno
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_distinit import session

_SECONDS_UNTIL_ABANDONED = 60
#: What a filesystem answers if it has no fsync, or none for folders.
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)
#: What a mounted bucket answers if it can't rename a file, or a folder that holds files.
CANNOT_RENAME = (errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EMFILE, errno.EXDEV, errno.EBUSY)


class AtomicWriteMixin:
    """For ``TorchCheckpointIO``, which writes to ``TMPDIR`` and then copies if that is another filesystem."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        target = local_path(path)
        if storage_options is not None or target is None:
            super().save_checkpoint(checkpoint, path, storage_options)  # type: ignore[misc]
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = partial_path(target)
        try:
            with partial.open("xb") as file:
                torch.save(checkpoint, file)
            flush(partial)
            _rename_or_copy(partial, target)
        finally:
            remove(partial)
        flush(target.parent)
        remove_abandoned(target)


def _rename_or_copy(partial: Path, target: Path) -> None:
    try:
        partial.replace(target)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        session.current().warn_once(
            f"The checkpoint {target} is written in place, because its filesystem can't rename it. A kill"
            " during the write would damage it. Give each checkpoint a new name.",
            key="checkpoint in place",
        )
        shutil.copyfile(partial, target)


def local_path(path: str | Path) -> Path | None:
    """``None`` for the URL of a remote file."""
    filesystem, name = url_to_fs(str(path))
    return Path(name) if isinstance(filesystem, LocalFileSystem) else None


def partial_path(target: Path) -> Path:
    """A new name beside ``target``, with no part of it: Lightning finds checkpoints by such parts."""
    return target.with_name(f"{_prefix(target)}-{os.urandom(4).hex()}.partial")


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, would survive the loss of this node."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise


def remove(path: Path) -> None:
    """A file or a folder, as far as that is possible."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def remove_abandoned(target: Path) -> None:
    """What a killed write of this checkpoint left. One that is still being written is newer than a minute."""
    for partial in target.parent.glob(f"{_prefix(target)}-*.partial"):
        with suppress(OSError):
            written = max(path.stat().st_mtime for path in (partial, *partial.rglob("*")))
            if written < target.stat().st_mtime - _SECONDS_UNTIL_ABANDONED:
                remove(partial)


def _prefix(target: Path) -> str:
    return f".{zlib.crc32(os.fsencode(target.name)):08x}"
