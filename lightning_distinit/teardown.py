"""Destroys the process group, at exit or when asked: once, within a deadline, and with no barrier."""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from lightning_distinit import deadlines
from lightning_distinit.gpu import nccl
from lightning_distinit.signals import is_main_thread

_log = logging.getLogger("lightning_distinit")
_SECONDS_AS_USUAL = 1.0
_SECONDS_BETWEEN_LOOKS = 0.25


class _Destroyer:
    """Destroys the group from a thread. The thread also ends if somebody else destroys it."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._has_failed = False
        self._begin, self._drained = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._destroy, name="distinit-teardown", daemon=True)
        self._thread.start()

    def run(self, device: torch.device | None, timeout: float, *, has_failed: bool, is_exit: bool) -> bool:
        """Whether the destroy ended in time. With no ``device`` there is none."""
        self._device, self._has_failed = device, has_failed
        may_be_slow = has_failed or nccl.destroy_waits_for_peers()
        self._begin.set()
        if not has_failed:
            # A slower peer may still need a collective that we have queued. Ctrl-C can end this wait.
            with suppress(KeyboardInterrupt):
                self._drained.wait(timeout)
        with _ctrl_c_ignored():
            deadline = deadlines.DESTROY_AFTER_ERROR if has_failed else deadlines.DESTROY_AFTER_SUCCESS
            is_slow = not self.wait(_SECONDS_AS_USUAL)
            if is_exit and is_slow and self._drained.is_set() and not has_failed:
                _free_cuda_graphs()
            has_ended = self.wait(max(0.0, deadline - _SECONDS_AS_USUAL))
        if not has_ended and not may_be_slow:
            _log.warning("The process group was not destroyed in %g s; going on without that.", deadline)
        return has_ended

    @property
    def is_waiting(self) -> bool:
        return self._thread.is_alive()

    def cancel(self) -> None:
        if self.is_waiting:  # In a forked child it isn't, and the event's lock may be held.
            self._begin.set()

    def wait(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _destroy(self) -> None:
        while not self._begin.wait(_SECONDS_BETWEEN_LOOKS) and dist.is_initialized():
            pass
        try:
            if self._device is None or not dist.is_initialized():
                return
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # A new thread starts on GPU 0.
                if not self._has_failed:
                    torch.cuda.synchronize()
            self._drained.set()
            # torch 2.6 holds the GIL while it joins gloo's threads, which may still need it.
            time.sleep(0.02)
            dist.destroy_process_group()
        except Exception as error:
            # After an error, this would only bury the user's own traceback.
            _log.log(logging.DEBUG if self._has_failed else logging.WARNING, "At exit: %s", error)
        finally:
            self._drained.set()


class GroupTeardown:
    """Destroys the group when asked or at exit, and then ends the ranks that this process has started."""

    def __init__(self, on_stuck_at_exit: Callable[[], None]) -> None:
        self._on_stuck_at_exit = on_stuck_at_exit
        self._device: torch.device | None = None  # Set once there is a group that is ours to destroy.
        self._timeout = 1800.0
        self._own_group: weakref.ref[dist.ProcessGroup] | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._has_failed = False
        self._standby: _Destroyer | None = None
        self._stuck: _Destroyer | None = None
        atexit.register(self._at_exit)

    @property
    def owns_group(self) -> bool:
        return self._device is not None and dist.is_initialized()

    def expect_group(self, device: torch.device, timeout: timedelta) -> None:
        self._device, self._timeout = device, timeout.total_seconds()
        # Python 3.12 can't start a thread at exit. But a lone CPU rank's destroy has nothing to wait for.
        may_hang = dist.is_initialized() and (device.type != "cpu" or dist.get_world_size() > 1)
        if sys.version_info >= (3, 12) and may_hang and not (self._standby and self._standby.is_waiting):
            self._standby = _Destroyer()

    def note_own_group(self) -> None:
        assert dist.group.WORLD is not None
        self._own_group = weakref.ref(dist.group.WORLD)

    def destroy_lone_group(self) -> None:
        """A one-rank group from our earlier run would be taken for the group of the next, larger one."""
        is_ours = dist.is_initialized() and self._own_group and self._own_group() is dist.group.WORLD
        if is_ours and dist.get_world_size() == 1:
            dist.destroy_process_group()

    def close(self) -> None:
        """Do nothing at exit."""
        atexit.unregister(self._at_exit)
        if self._standby:
            self._standby.cancel()

    @contextmanager
    def watching(self, children: Callable[[], Iterable[subprocess.Popen[bytes]]]) -> Iterator[None]:
        """Note how a run ends, and which ranks it started. A later run may still make up for an error."""
        self._has_failed = False
        try:
            yield
        except BaseException as error:
            self._has_failed = not (isinstance(error, SystemExit) and error.code == 0)
            raise
        finally:
            self._children += [child for child in children() if child not in self._children]

    def destroy_now(self, *, has_failed: bool) -> None:
        """Destroy the group, whoever has made it. After one destroy that is stuck, no other is tried."""
        if self._stuck or not dist.is_initialized():
            return
        is_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        device = self._device or torch.device(f"cuda:{torch.cuda.current_device()}" if is_cuda else "cpu")
        destroyer = _Destroyer()
        if not destroyer.run(device, self._timeout, has_failed=has_failed, is_exit=False):
            self._stuck = destroyer

    def wait_until_destroyed(self, seconds: float) -> None:
        """A destroy that has missed its deadline may still end, and must not take a new group with it."""
        if self._stuck and not self._stuck.wait(seconds):
            raise RuntimeError(
                f"The last process group is still being destroyed after {seconds:g} s, so there can be no new"
                " one. Free any CUDA graph that holds a collective before shutdown()."
            )
        self._stuck = None

    def _at_exit(self) -> None:
        is_uncaught = getattr(sys, "last_value", None) is not None
        has_failed = self._has_failed or is_uncaught
        is_done = not self._stuck
        if is_done and self.owns_group:
            try:
                destroyer = self._standby if self._standby and self._standby.is_waiting else _Destroyer()
            except RuntimeError:  # No thread can start any more.
                dist.destroy_process_group()
            else:
                is_done = destroyer.run(self._device, self._timeout, has_failed=has_failed, is_exit=True)
        with _ctrl_c_ignored():
            if not is_done:
                self._on_stuck_at_exit()
            if is_uncaught:
                self._end_children()

    def _end_children(self) -> None:
        """The ranks that Lightning started would wait for us until their timeout."""
        deadline = time.monotonic() + deadlines.DESTROY_AFTER_ERROR
        for child in self._children:
            try:
                child.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(deadlines.DESTROY_AFTER_ERROR)


def exit_at_once() -> NoReturn:
    """With status 0 and all output written, but none of Python's or C++'s clean-up."""
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    try:
        for child in multiprocessing.active_children():
            if child.daemon:  # Loader workers, which Python's exit would have ended.
                child.terminate()
    finally:  # torch's handler of SIGCHLD raises when it sees that a worker was killed.
        os._exit(0)


@contextmanager
def _ctrl_c_ignored() -> Iterator[None]:
    if not is_main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        if earlier is not None:
            signal.signal(signal.SIGINT, earlier)


def _free_cuda_graphs() -> None:
    """NCCL waits for ever for a graph that holds one of its collectives to be freed."""
    for graph in gc.get_objects():
        if issubclass(type(graph), torch.cuda.CUDAGraph):  # isinstance() would wake lazy proxies.
            graph.reset()
