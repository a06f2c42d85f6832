"""Detects OpenMP's own thread binding, which conflicts with ours.

When told to bind, OpenMP pins the main thread to one core as soon as torch is imported. Each thread that
it starts later goes to the next core of the mask that it saw then, which is the same core in every rank.
"""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

_PLACE_LISTS = ("OMP_PLACES", "GOMP_CPU_AFFINITY")
_RUNTIME = re.compile(r"/lib(gomp|omp|iomp5)[-.][^/]*$")  # GNU's, LLVM's (conda's torch) and Intel's.
_INTEL_BINDINGS = ("compact", "scatter", "balanced", "explicit")


def binding_variables() -> list[str]:
    """The variables that tell OpenMP to bind threads."""
    switch = os.environ.get("OMP_PROC_BIND", "").strip().lower()
    names = [name for name in ("OMP_PROC_BIND", *_PLACE_LISTS) if os.environ.get(name) and switch != "false"]
    if any(word in os.environ.get("KMP_AFFINITY", "").lower() for word in _INTEL_BINDINGS):
        names.append("KMP_AFFINITY")
    return names


def places() -> list[frozenset[int]]:
    """The sets of CPUs that OpenMP binds threads to. They lie in the mask that the process began with."""
    found = []
    with suppress(OSError, AttributeError):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        for path in sorted({line[line.index("/") :] for line in lines if _RUNTIME.search(line)}):
            library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cpus)
                found.append(frozenset(cpus))
    return found
