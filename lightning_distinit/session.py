"""The session: everything that this process has set up, and the only mutable module-level state.

This module loads no torch. ``startup.py`` fills the session in, and the other layers read from it.
"""

import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from lightning_distinit.compat import exit_status
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch, detect, exports
from lightning_distinit.launch.process import inspect_process, own_identity
from lightning_distinit.placement.binding import ProcessBinding
from lightning_distinit.signals import SignalHandlers, WorkerShield

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

    from lightning_distinit.integrations.script import ScriptStart
    from lightning_distinit.logs.prefix import RankPrefix
    from lightning_distinit.monitor.client import MonitorClient
    from lightning_distinit.monitor.stop_agreement import StopAgreement
    from lightning_distinit.options import ConsistencyChecks
    from lightning_distinit.parallel.groups import Subgroups
    from lightning_distinit.parallel.seeding import OwnSeed
    from lightning_distinit.rendezvous.address import Answers
    from lightning_distinit.rendezvous.exchange import Rendezvous
    from lightning_distinit.report import RankReport
    from lightning_distinit.run.loop import LoopConfig
    from lightning_distinit.run.run import Run
    from lightning_distinit.teardown import GroupTeardown
    from lightning_distinit.threads import ThreadPool

_log = logging.getLogger("lightning_distinit")


class Session:
    """Owns this process's state. Three calls reset parts of it:

    - ``leave_group`` ends the runs and destroys the process group. This is ``shutdown()``.
    - ``leave_job`` drops the runs and leaves the monitors, but keeps the group. A forked child does this.
    - ``close`` does both, and undoes the binding, the variables and every patch.
    """

    def __init__(self) -> None:
        self.undo = ExitStack()
        """What ``close`` must take back."""

        # This process's place in the job, from the latest start.
        self.forced_launcher: str | None = None
        self.launcher_answers: Answers = {}
        self.rendezvous: Rendezvous | None = None
        """It holds the store, which must live on because the process group uses it."""
        self.launch: Launch | None = None
        self.device: torch.device | None = None
        self.sees_all_gpus = True
        self.report: RankReport | None = None
        self.script_starts: dict[str, ScriptStart] = {}
        """The latest call of ``init`` and of ``setup``, by name."""

        # What ties it to the other ranks.
        self.monitor: MonitorClient | None = None
        self.runs: list[Run] = []
        """Those that are in progress, the innermost last."""
        self.loop_config: LoopConfig | None = None
        self.consistency_checks: ConsistencyChecks = True
        """The option of the latest start, for ``check_consistency``."""
        self.lone_agreement: StopAgreement | None = None
        """That of a rank with no monitor. A stop that one run has not reached holds for the next."""
        self.signals = SignalHandlers()
        self.workers = WorkerShield()
        self.child_ranks: list[object] = []
        """The ranks that this one has started. Python warns if their ``Popen`` is dropped while they run."""
        self.subgroups: WeakKeyDictionary[ProcessGroup, Subgroups] = WeakKeyDictionary()
        self.group_devices: WeakKeyDictionary[ProcessGroup, torch.device] = WeakKeyDictionary()
        """This rank's GPU in a default group. torch knows it only if the group was given ``device_id``."""
        self.fit_counts: Counter[str] = Counter()
        self._teardown: GroupTeardown | None = None

        # Tuning and output.
        self.binding = ProcessBinding()
        self.drivers_l2_sizes: dict[torch.device, int] = {}
        self.side_streams: dict[tuple[str | None, int], torch.cuda.Stream] = {}
        self.own_seed: tuple[OwnSeed, int] | None = None
        """The latest call of ``set_seed`` that gave ranks different seeds, and the seed that this one got."""
        self.per_thread = threading.local()
        self.log_prefix: RankPrefix | None = None
        self._threads: ThreadPool | None = None
        self._done: set[object] = set()

    @property
    def threads(self) -> "ThreadPool":
        if self._threads is None:
            from lightning_distinit.threads import ThreadPool

            self._threads = ThreadPool(self.binding.allowed_cpus())
            self.undo.callback(self._threads.restore)
        return self._threads

    @property
    def teardown(self) -> "GroupTeardown":
        """From its first use on, it destroys our process group at exit."""
        if self._teardown is None:
            from lightning_distinit.teardown import GroupTeardown

            self._teardown = GroupTeardown(self._skip_native_cleanup)
        return self._teardown

    def _skip_native_cleanup(self) -> None:
        exit_status.skip_native_cleanup()
        if self.monitor:
            self.monitor.exit_reporter.register()  # Or the monitor would never learn our status.

    @contextmanager
    def on_all_cpus(self) -> Iterator[None]:
        """Surrounds work that only this rank of the machine does, while the others wait."""
        with self.binding.widened() as size, self.threads.enlarged(size):
            yield

    def launch_variables(self) -> dict[str, str]:
        return {**os.environ, **({"DISTINIT_LAUNCHER": self.forced_launcher} if self.forced_launcher else {})}

    def detect_launch(self) -> Launch:
        """The launch as the variables describe it now, before any rendezvous has completed it."""
        return detect(self.launch_variables(), inspect_process(os.environ))

    def force_launcher(self, launcher: str) -> None:
        """As ``DISTINIT_LAUNCHER`` does, except that programs which this one starts don't inherit it."""
        try:
            detect({**os.environ, "DISTINIT_LAUNCHER": str(launcher)}, inspect_process(os.environ))
        except LaunchError as error:
            error.args = (str(error).replace("DISTINIT_LAUNCHER", "launcher"),)
            raise
        self.forced_launcher = str(launcher)

    def set_variables(self, values: dict[str, str]) -> None:
        """Set environment variables until the session closes."""
        for name, value in values.items():
            self.undo.callback(_restore_variable, name, value, os.environ.get(name))
            os.environ[name] = value

    def is_first(self, key: object) -> bool:
        """True the first time that it is asked about ``key``."""
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    def warn_once(self, text: str, key: object = None) -> None:
        if self.is_first(key or text):
            _log.warning("lightning-distinit: %s", text)

    def leave_group(self, *, has_failed: bool = False) -> None:
        """The monitors stay, so that a rank which fails after this still ends the job and says why."""
        while self.runs:
            self.runs[-1].end()
        self.teardown.destroy_now(has_failed=has_failed)

    def leave_job(self, *, in_fork: bool = False) -> None:
        """Leave as a healthy rank. A forked child only lets go of what it has inherited."""
        self.runs.clear()
        self.lone_agreement = None
        self.signals.restore()
        self.leave_monitors(in_fork=in_fork)
        if self._teardown is not None:
            self._teardown.close()
            self._teardown = None

    def leave_monitors(self, *, in_fork: bool = False) -> None:
        if self.monitor is not None:
            self.signals.restore()
            self.monitor.close(in_fork=in_fork)
            self.monitor = None

    def close(self) -> None:
        """Leave the process as the session found it."""
        if self._teardown is not None and self._teardown.owns_group:
            self.leave_group()
        self.leave_job()
        self.binding.release(from_openmp=False)
        if exports.owner_of(os.environ) == own_identity():
            exports.retract(os.environ)
        self.undo.close()
        vars(self).update(vars(Session()))


def current() -> Session:
    return _session


def _restore_variable(name: str, ours: str, before: str | None) -> None:
    if os.environ.get(name) == ours:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _before_fork() -> None:
    _session.binding.before_fork()
    _session.signals.block_for_fork()


def _after_fork_in_parent() -> None:
    _session.signals.unblock_after_fork()
    if _session.monitor:
        _session.monitor.scan_children()


def _after_fork_in_child() -> None:
    """The child keeps the binding and the log prefix, as it may be a loader worker of this rank."""
    _session.leave_job(in_fork=True)
    _session.signals.unblock_after_fork()
    _session.binding.after_fork()
    if _session._threads:
        _session._threads.shrink()


_session = Session()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
