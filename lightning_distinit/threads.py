"""Sizes torch's thread pool, unless the user has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_distinit.launch import exports
from lightning_distinit.launch.process import own_identity
from lightning_distinit.placement.discovery import discover

_OMP = "OMP_NUM_THREADS"
_SIZE_AT_IMPORT = torch.get_num_threads()


class ThreadPool:
    """Tells a size that the user chose from torch's default, Lightning's guess and our own choice."""

    def __init__(self, allowed: frozenset[int]) -> None:
        self._allowed = allowed
        self._original = torch.get_num_threads()
        self._usual: int | None = None  #: While the pool is enlarged, its size from before.
        #: The size that the pool has if the user has left it alone.
        self._expected: int | None = _SIZE_AT_IMPORT
        if _OMP not in os.environ and not _may_be_default(_SIZE_AT_IMPORT, allowed):
            self._expected = None  # set_num_threads was called before our import.

    def users_size(self) -> int | None:
        """The size that the user chose, if any. Ask before Lightning's launcher sets its own."""
        size = torch.get_num_threads()
        # `fabric run` gives every rank a thread for each of the node's CPUs.
        is_fabrics = os.environ.get("LT_CLI_USED") == "1" and os.environ.get(_OMP) == str(len(self._allowed))
        is_in_variable = _OMP in os.environ and not (exports.is_exported(os.environ, _OMP) or is_fabrics)
        return size if is_in_variable or "MKL_NUM_THREADS" in os.environ or size != self._expected else None

    def resize(self, size: int, *, is_users: bool) -> None:
        self._usual = None
        if torch.get_num_threads() != size:
            torch.set_num_threads(size)
        if not is_users:
            self._expected = size
            if not exports.is_exported(os.environ, _OMP):
                os.environ.pop(_OMP, None)  # Lightning's guess.
            exports.export(os.environ, {_OMP: size}, own_identity())

    @contextmanager
    def enlarged(self, size: int | None) -> Iterator[None]:
        """Use ``size`` threads in a block. Its child processes get the usual number, as they are many."""
        usual = torch.get_num_threads()
        if size is None or size <= usual or self.users_size() is not None:
            yield
            return
        self._usual, self._expected = usual, size
        torch.set_num_threads(size)
        try:
            yield
        finally:
            self.shrink()

    def shrink(self) -> None:
        """Undo ``enlarged``, unless the user has chosen a size since."""
        if self._usual is not None and torch.get_num_threads() == self._expected:
            torch.set_num_threads(self._usual)
            self._expected = self._usual
        self._usual = None

    def restore(self) -> None:
        if torch.get_num_threads() == self._expected != self._original:
            torch.set_num_threads(self._original)


def _may_be_default(size: int, allowed: frozenset[int]) -> bool:
    """torch doesn't tell its default. Depending on the build, it counts all or allowed CPUs or cores."""
    try:
        cores = discover(allowed, set()).cores
    except Exception:  # Placement reports that.
        return True
    counts = {len(allowed), os.cpu_count()}
    for some in (cores, [core for core in cores if not allowed.isdisjoint(core)]):
        counts |= {len(some), sum(len(core) > 1 for core in some)}  # The second: performance cores.
    return size in counts
