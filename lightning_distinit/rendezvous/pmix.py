"""Learns rank 0's host from Open MPI, through libpmix.

The library is loaded in a short-lived process of its own, which runs this file as a script. Its threads,
its libevent and hwloc, and a crash over a mismatched version all stay out of the training process.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_SECONDS = 60
_STRING = 3  # PMIX_STRING


class _Proc(ctypes.Structure):
    """``pmix_proc_t``."""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    """The start of ``pmix_value_t``."""

    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def ask(loaded_by_launcher: Iterable[str]) -> str:
    """The launcher's own name for rank 0's host. No other rank need take part."""
    libraries = [path for path in loaded_by_launcher if Path(path).name.startswith("libpmix.so")]
    if directory := os.environ.get("OMPI_LIBDIR_LOC"):
        libraries.append(f"{directory}/libpmix.so.2")
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", __file__, *dict.fromkeys(libraries), "libpmix.so.2"],
            # Version 4 removes its shared-memory store once a node's clients have left.
            env={**os.environ, "PMIX_MCA_gds": "hash"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"libpmix gave no answer in {_SECONDS} s") from None
    if answer.returncode or not answer.stdout.split():
        raise OSError(answer.stderr.strip().rpartition("\n")[2] or f"libpmix ended with {answer.returncode}")
    return answer.stdout.split()[-1]


def _load(libraries: list[str]) -> ctypes.CDLL:
    for library in libraries:
        try:
            return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        except OSError:
            continue
    sys.exit("libpmix.so.2 was not found")


def _print_host_of_rank_0(libraries: list[str]) -> None:
    pmix, none = _load(libraries), ctypes.c_size_t(0)
    me, value = _Proc(), ctypes.POINTER(_Value)()
    if status := pmix.PMIx_Init(ctypes.byref(me), None, none):
        sys.exit(f"PMIx_Init failed with {status}")
    status = pmix.PMIx_Get(
        ctypes.byref(_Proc(me.namespace, 0)), b"pmix.hname", None, none, ctypes.byref(value)
    )
    host = value.contents.string if status == 0 and value.contents.type == _STRING else None
    pmix.PMIx_Finalize(None, none)
    if not host:
        sys.exit(f"PMIx_Get failed with {status}")
    print(host.decode())


if __name__ == "__main__":
    _print_host_of_rank_0(sys.argv[1:])
