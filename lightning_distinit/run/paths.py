"""Questions about a checkpoint's path, which may be a URL."""

import os
import tempfile
from datetime import datetime
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def absolute(path: str | Path, folder: str = "") -> str:
    """The path as seen from ``folder``, or else from the current one. A URL stays as it is."""
    text = os.fspath(path)
    if "://" in text:
        return text
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))  # noqa: PTH100, PTH111, PTH118


def exists(path: str | Path) -> bool:
    filesystem, name = url_to_fs(str(path))
    return bool(filesystem.exists(name))


def modified(path: str | Path) -> datetime:
    filesystem, name = url_to_fs(str(path))
    time: datetime = filesystem.modified(name)
    return time


def why_unwritable(path: str | Path) -> str | None:
    """Tries the nearest folder that exists, and leaves nothing there. A remote path is not tried."""
    filesystem, name = url_to_fs(str(path))
    if not isinstance(filesystem, LocalFileSystem):
        return None
    folder = next(parent for parent in Path(name).parents if os.path.lexists(parent))
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".distinit-", buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return f"{folder}: {error.strerror}"
    return None
