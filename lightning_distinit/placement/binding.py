"""Binds this process: discovers the machine, plans for all of its ranks, and applies this rank's part."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lightning_distinit.placement import memory, openmp
from lightning_distinit.placement.advice import advise
from lightning_distinit.placement.affinity import Affinity, check_affinity
from lightning_distinit.placement.cpus import current_cpus, move_threads, reachable
from lightning_distinit.placement.discovery import discover
from lightning_distinit.placement.gloo import GlooScheduling
from lightning_distinit.placement.machine import Machine
from lightning_distinit.placement.mask import RankMask
from lightning_distinit.placement.planner import (
    CpuBinding,
    RankResources,
    explicit_cpus,
    loader_cpus,
    plan,
    thread_count,
)
from lightning_distinit.placement.quota import cpu_quota
from lightning_distinit.placement.watcher import LoadWatcher


@dataclass(frozen=True)
class Placement:
    """The outcome of binding a rank."""

    cpus: frozenset[int]  #: What the process is really on.
    numa: tuple[int, ...] = ()  #: The nodes that its memory comes from, if it was placed.
    threads: int | None = None  #: The size for torch's thread pool. None leaves it alone.
    notices: tuple[str, ...] = ()  #: Equal on all ranks with the same trouble.


class ProcessBinding:
    """This process's CPU mask and memory policy, and what they were before."""

    def __init__(self) -> None:
        self._mask: RankMask | None = None
        self._watcher: LoadWatcher | None = None
        self._memory = memory.MemoryPolicy()
        self._gloo = GlooScheduling()
        self._of_all_ranks = frozenset[int]()
        """The CPUs that any rank on this machine may use. Empty if the user has chosen this rank's."""
        self._threads_for_all = 1
        self._for_child = frozenset[int]()

    @property
    def is_bound(self) -> bool:
        """Whether the process is where we put it. If anyone has changed the mask since, theirs counts."""
        return self._mask is not None and self._mask.is_in_force()

    def allowed_cpus(self) -> frozenset[int]:
        """The CPUs that this process may use: its mask before we or OpenMP narrowed it. Empty off Linux."""
        if self._mask and self.is_bound:
            return self._mask.allowed
        current = current_cpus()
        if current and openmp.binding_variables() and current in (places := openmp.places()):
            return current.union(*places)
        return current

    def worker_cpus(self) -> frozenset[int]:
        """The CPUs for this rank's loader workers. Empty unless the process is bound."""
        return self._mask.for_workers if self._mask and self.is_bound else frozenset()

    def bind(
        self,
        affinity: Affinity,
        ranks: Sequence[RankResources],
        index: int,
        launcher: str,
        child_ranks: Sequence[int] = (),
    ) -> Placement:
        """Bind this process, which is ``ranks[index]``. Every rank of the machine passes the same ranks.

        ``child_ranks`` has the process ids of those that it has started.

        Only a wrong ``affinity`` raises. Any other trouble leaves the process where it is, with a notice.
        """
        choice = check_affinity(affinity)
        if choice is None or not all(rank.allowed for rank in ranks):
            return Placement(current_cpus())
        if not isinstance(choice, str):
            explicit_cpus(ranks, choice)
        try:
            return self._bind(choice, ranks, index, launcher, child_ranks)
        except Exception as error:
            notice = (
                f"Could not bind ranks to their cores ({type(error).__name__}: {error}), so they stay where "
                "they were. Pass affinity=None to skip this step."
            )
            return Placement(current_cpus(), notices=(notice,))

    def watch_load(self) -> None:
        """Call when a group has been made."""
        if self._watcher and self.is_bound:
            self._watcher.update()

    @contextmanager
    def widened(self) -> Iterator[int | None]:
        """Run a block on the CPUs of all the machine's ranks, and yield the thread count for those.

        It yields None, and changes nothing, if the rank isn't bound or its CPUs are the user's choice.
        """
        mask, reason = self._mask, object()
        if not (mask and self.is_bound and self._of_all_ranks > mask.cpus):
            yield None
            return
        preferred = self._memory.nodes
        try:
            with mask.lock:
                cpus = reachable(self._of_all_ranks) or mask.cpus
                mask.widen(reason, cpus)
            with suppress(OSError):
                self._memory.reset()
            yield min(self._threads_for_all, len(cpus))
        finally:
            mask.narrow(reason)
            if preferred and mask is self._mask:
                with suppress(OSError):
                    self._memory.prefer(preferred)

    def release(self, *, from_openmp: bool = True) -> None:
        """Undo the binding and the memory policy, so that ranks started from here inherit neither.

        ``from_openmp`` also frees a process that OpenMP, not we, has pinned to one core.
        """
        was_bound, allowed = self.is_bound, self.allowed_cpus()
        self._drop_mask()
        with suppress(OSError):
            if (from_openmp or was_bound) and allowed != current_cpus():
                move_threads(allowed)
        with suppress(OSError):
            self._memory.reset()

    def before_fork(self) -> None:
        """The child can't tell whether it is bound, because LLVM's OpenMP resets its mask before we run."""
        mask = self._mask
        self._for_child = mask.for_workers | mask.applied if mask and self.is_bound else frozenset()

    def after_fork(self) -> None:
        """Give a forked child the workers' CPUs. That reaches workers of loaders that no hook shows us."""
        if self._mask:
            self._mask.after_fork()
        with suppress(OSError):
            if self._for_child:
                os.sched_setaffinity(0, self._for_child)

    def _drop_mask(self) -> None:
        if self._mask:
            self._mask.drop()
            self._gloo.set_policy(is_batch=False)
        self._mask = self._watcher = None

    def _bind(
        self,
        choice: str | Sequence[Sequence[int]],
        ranks: Sequence[RankResources],
        index: int,
        launcher: str,
        child_ranks: Sequence[int],
    ) -> Placement:
        allowed = frozenset().union(*(rank.allowed for rank in ranks))
        machine = discover(allowed, {rank.gpu for rank in ranks if rank.gpu})
        bindings = plan(machine, ranks, choice)
        quota = cpu_quota()
        own, threads = bindings[index], thread_count(machine, bindings, index, quota)

        notices = []
        if variables := openmp.binding_variables():
            notices.append(
                f"With {' and '.join(variables)} set, OpenMP shrinks the main thread's mask to one core and "
                f"pins its own threads regardless of other ranks. Run `unset {' '.join(variables)}` before "
                "the job."
            )
        if isinstance(choice, str):
            notices += advise(machine, ranks, bindings, "" if _mpi_binding_is_off() else launcher)

        if not (self._mask and self._watcher and self.is_bound and own.cpus == self._mask.cpus):
            before = self.allowed_cpus()
            self._drop_mask()
            move_threads(own.cpus)
            self._mask = RankMask(before)
            self._watcher = LoadWatcher(self._mask, self._gloo)
        mask = self._mask
        mask.for_workers = loader_cpus(machine, bindings, index, ranks[index].allowed)
        mask.descendants.other_ranks = {*mask.descendants.other_ranks, *child_ranks}
        self._watcher.may_widen = choice == "exclusive" and mask.cpus != mask.allowed
        if not self._watcher.may_widen:
            mask.narrow(self._watcher)
        self._of_all_ranks = allowed if isinstance(choice, str) else frozenset()
        self._threads_for_all = thread_count(machine, [CpuBinding(allowed, ())], 0, quota)
        numa, trouble = self._prefer_memory(machine, own)
        return Placement(mask.cpus, numa, threads, (*notices, *trouble))

    def _prefer_memory(self, machine: Machine, own: CpuBinding) -> tuple[tuple[int, ...], list[str]]:
        everywhere = machine.nodes_of(machine.cpus)
        by_default = machine.nodes_of(own.cpus)
        try:
            # Preferring every node would gain nothing, and turn off the kernel's own balancing between them.
            nodes = () if len(everywhere) > 1 and own.numa == everywhere else own.numa
            usable = memory.usable_nodes()
            preferred = self._memory.prefer(nodes)
            return preferred or tuple(node for node in by_default if node in usable) or usable, []
        except OSError as error:
            if by_default == own.numa:  # The kernel's default does the same.
                return by_default, []
            return by_default, [
                f"Could not prefer the memory next to each GPU ({error.strerror}), so pages come from the "
                "node that first touches them. In Docker, allow it with --cap-add SYS_NICE."
            ]


def _mpi_binding_is_off() -> bool:
    names = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
    return any(os.environ.get(name) == "none" for name in names)
