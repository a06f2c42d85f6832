"""Makes a checkpoint atomic that a sharded strategy writes by itself, with no ``CheckpointIO``."""

import ctypes
import inspect
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_distinit import session
from lightning_distinit.compat import lightning_checkpoints
from lightning_distinit.integrations import packages
from lightning_distinit.integrations.checkpoint_io import (
    CANNOT_RENAME,
    flush,
    local_path,
    partial_path,
    remove,
    remove_abandoned,
)
from lightning_distinit.parallel import collectives

#: A shard of ``torch.distributed.checkpoint``, which flushes each itself.
_SHARD_SUFFIX = ".distcp"
_DEEPSPEEDS_FOLDER = "checkpoint"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def save(strategy: Any, stock_save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Call a strategy's ``save_checkpoint``, a Trainer's or Fabric's, with these arguments."""
    if not _is_needed(strategy, stock_save):
        stock_save(*args, **kwargs)
        return
    call = inspect.signature(stock_save).bind(*args, **kwargs)
    name = "path" if "path" in call.arguments else "filepath"

    def write(path: str | Path) -> None:
        call.arguments[name] = path
        stock_save(*call.args, **call.kwargs)

    _save_and_rename(strategy, write, call.arguments[name])


def _save_and_rename(strategy: Any, write: Callable[[str | Path], None], path: str | Path) -> None:
    """Have ``write`` save under a hidden name, and rename the result once every rank has written its part.

    The strategy's own barrier won't do, as it lets a rank pass when another has failed.
    """
    names = collectives.broadcast(_choose_names(strategy, path) if strategy.is_global_zero else None)
    if names is None:
        write(path)
        return
    target, partial = names
    is_folder = writes_folder(strategy)
    is_in_charge = strategy.local_rank == 0 if is_folder else strategy.is_global_zero
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        if is_folder:
            collectives.barrier()
        if is_in_charge:
            _flush_all(partial)
        if is_folder:
            collectives.barrier()
    except BaseException:
        with suppress(OSError):  # Claimed first, or another rank could put in place what is half removed.
            if is_in_charge and (claimed := _claim(partial, target)):
                remove(claimed)
        raise
    if is_in_charge and (claimed := _claim(partial, target)):
        _put_in_place(claimed, target)
    collectives.barrier()


def _is_needed(strategy: Any, stock_save: Callable[..., None]) -> bool:
    """Not if the user's own code saves, or DeepSpeed goes on writing later: both need the real path."""
    package = packages.package_of(type(strategy))
    if not stock_save.__module__.startswith(f"{package.name}."):
        return False
    if _is_deepspeed(strategy):
        config = strategy.config or {}
        is_decoupled = (config.get("checkpoint", {}).get("writer") or {}).get("decoupled")
        return not (is_decoupled or config.get("datastates") or config.get("nebula", {}).get("enabled"))
    kinds = tuple(package.load("strategies", name) for name in ("FSDPStrategy", "ModelParallelStrategy"))
    # A Trainer gives a single file to its CheckpointIO, while Fabric writes that by itself too.
    return isinstance(strategy, kinds) and (package == packages.FABRIC or writes_folder(strategy))


def writes_folder(strategy: Any) -> bool:
    return _is_deepspeed(strategy) or lightning_checkpoints.saves_shards(strategy)


def _is_deepspeed(strategy: Any) -> bool:
    return isinstance(strategy, packages.package_of(type(strategy)).load("strategies", "DeepSpeedStrategy"))


def _choose_names(strategy: Any, path: str | Path) -> tuple[Path, Path] | None:
    """The checkpoint's name and the hidden one, or ``None`` to leave the whole save to Lightning."""
    target = local_path(path)
    if target and target.is_dir():
        target = target.resolve()
        if not writes_folder(strategy) and not (target / "meta.pt").exists():
            return None  # Lightning refuses to put a file in its place.
        if why := _why_irreplaceable(target):
            session.current().warn_once(
                f"The checkpoint {path} is written in place, because that folder {why}. A kill during the"
                " write would damage it. Save to a new name inside the folder.",
                key="checkpoint in place",
            )
            return None
    if target and not _can_rename_folders(target):
        session.current().warn_once(
            f"The checkpoint {path} is written in place, because its filesystem can't rename folders. A kill"
            " during the write would damage it. Give each checkpoint a new name.",
            key="checkpoint in place",
        )
        return None
    return (target, partial_path(target)) if target else None


def _can_rename_folders(target: Path) -> bool:
    """Any other error, such as a full disk, is no reason to write over the previous checkpoint."""
    probe, renamed = partial_path(target), partial_path(target)
    try:
        probe.mkdir(parents=True)
        (probe / "file").write_bytes(b"")
        probe = probe.rename(renamed)
    except OSError as error:
        return error.errno not in CANNOT_RENAME
    finally:
        remove(probe)
    return True


def _why_irreplaceable(folder: Path) -> str | None:
    if folder.is_mount() or not os.access(folder.parent, os.W_OK):
        return "can't be renamed"
    if folder == Path.cwd():
        return "is the working directory"
    if any(entry.is_dir() and entry.name != _DEEPSPEEDS_FOLDER for entry in folder.iterdir()):
        return "holds other folders"
    return None


def _flush_all(partial: Path) -> None:
    """Only its own node can flush what a rank has written. A node may have written nothing."""
    for path in (*partial.rglob("*"), partial):
        if path.suffix != _SHARD_SUFFIX:
            with suppress(FileNotFoundError):
                flush(path)


def _claim(partial: Path, target: Path) -> Path | None:
    """Of all nodes that share a filesystem, just one can rename the checkpoint. That one puts it in place."""
    claimed = partial_path(target)
    with suppress(FileNotFoundError):  # NFS also answers so when it has repeated a rename that succeeded.
        partial.rename(claimed)
    return claimed if claimed.exists() else None


def _put_in_place(new: Path, target: Path) -> None:
    old = new
    if not target.exists() or not (target.is_dir() or new.is_dir()):
        new.replace(target)
    else:
        if target.is_dir() and new.is_dir():
            _keep_other_files(target, new)
        if not _exchange(new, target):
            # Visible, and never cleared as abandoned: for a moment this is the checkpoint to resume from.
            old = target.rename(target.with_name(f"{target.name}.previous-{os.urandom(4).hex()}"))
            new.rename(target)
    flush(target.parent)
    if old != new:  # What is half removed must not look like a checkpoint.
        old.rename(new)
    remove(new)
    remove_abandoned(target)


def _keep_other_files(old: Path, new: Path) -> None:
    """Lightning writes into the folder that exists, where the user may keep a configuration or a log."""
    for entry in old.iterdir():
        if entry.suffix == _SHARD_SUFFIX or (kept := new / entry.name).exists():
            continue
        if entry.is_dir():
            shutil.copytree(entry, kept, symlinks=True, copy_function=_link)
        else:
            _link(entry, kept)
    with suppress(OSError):
        shutil.copymode(old, new)
    flush(new)


def _link(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:  # The filesystem has no hard links.
        shutil.copy2(source, destination, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. Linux's local filesystems can, and most network filesystems can't."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0
