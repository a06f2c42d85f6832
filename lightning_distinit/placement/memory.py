"""The memory policy: which NUMA nodes new pages should come from.

It is only ever a preference, so a full node spills over and never ends the job. Linux keeps one policy for
each thread: it covers the caller, and the threads and processes that the caller starts later.
"""

import ctypes
import errno
import os
import platform
from collections.abc import Iterable
from typing import NamedTuple

#: The numbers of set_mempolicy and get_mempolicy, which the C library doesn't wrap.
_SYSCALLS = {"x86_64": (238, 239), "aarch64": (237, 236), "riscv64": (237, 236), "ppc64le": (261, 260)}
_DEFAULT, _PREFERRED, _PREFERRED_MANY = 0, 1, 5
_MEMS_ALLOWED = 4
_MAX_NODES = 1024
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
_Mask = ctypes.c_ulong * (_MAX_NODES // _WORD_BITS)
_MASK_SIZE = ctypes.c_ulong(_MAX_NODES + 1)  # The kernel reads one bit fewer than it is told.


class _Policy(NamedTuple):
    """A memory policy, as the kernel reports it."""

    mode: int
    nodes: tuple[int, ...]


_NO_POLICY = _Policy(_DEFAULT, ())


def usable_nodes() -> tuple[int, ...]:
    """The nodes that have memory and that the cpuset allows."""
    return _get(_MEMS_ALLOWED).nodes


class MemoryPolicy:
    """Sets the policy, and remembers it so as to tell it from one that the user has set."""

    def __init__(self) -> None:
        self._ours = _NO_POLICY

    @property
    def nodes(self) -> tuple[int, ...]:
        """Those that we have made the process prefer."""
        return self._ours.nodes

    def prefer(self, nodes: Iterable[int]) -> tuple[int, ...]:
        """Prefer the usable ones of ``nodes``, unless the user has set a policy.

        Returns the nodes of the policy now in force, read back from the kernel. The default policy has none:
        it takes each page from the node that asks for it.
        """
        current = _get()
        if current not in (_NO_POLICY, self._ours):
            return current.nodes
        usable = tuple(sorted(set(nodes).intersection(usable_nodes())))
        try:
            _set(_Policy((_DEFAULT, _PREFERRED, _PREFERRED_MANY)[min(len(usable), 2)], usable))
        except OSError as error:
            if error.errno != errno.EINVAL or len(usable) < 2:
                raise
            _set(_NO_POLICY)  # Before Linux 5.15 only one node can be preferred.
        self._ours = _get()
        return self._ours.nodes

    def reset(self) -> None:
        """Remove the policy if it is ours."""
        if self._ours != _NO_POLICY and _get() == self._ours:
            _set(_NO_POLICY)
        self._ours = _NO_POLICY


def _set(policy: _Policy) -> None:
    mask = _Mask()
    for node in policy.nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    _syscall(0, ctypes.c_long(policy.mode), mask, _MASK_SIZE)


def _get(flags: int = 0) -> _Policy:
    mode, mask = ctypes.c_int(), _Mask()
    _syscall(1, ctypes.byref(mode), mask, _MASK_SIZE, None, ctypes.c_ulong(flags))
    nodes = (node for node in range(_MAX_NODES) if mask[node // _WORD_BITS] >> node % _WORD_BITS & 1)
    return _Policy(mode.value, tuple(nodes))


def _syscall(which: int, *arguments: object) -> None:
    numbers = _SYSCALLS.get(platform.machine())
    if numbers is None or _WORD_BITS != 64:
        raise OSError(errno.ENOSYS, f"not supported on {platform.machine()}")
    if ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(numbers[which]), *arguments):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
