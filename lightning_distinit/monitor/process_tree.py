"""A rank's process and its descendants, as ``/proc`` shows them."""

import fcntl
import os
import re
import signal
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

_EXITING = 0x4  # PF_EXITING
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8  # Linux 6.15
_SECONDS_TO_TIDY = 0.3
_SHARE_OF_TIME = 0.002


class ProcessTree:
    """The processes that must end with a rank.

    One that has left the rank's session, such as a detached uploader, is meant to outlive it.

    An orphan can't be traced to its parent, so the tree is scanned while the rank lives. Each process's start
    time is kept, because ids are reused.
    """

    def __init__(self, pid: int, others: Collection[int]) -> None:
        """``others`` are children that are ranks themselves, and have monitors of their own."""
        self._pid, self._others = pid, others
        self._started, self._session = _started(pid), ""
        self._descendants: dict[int, str] = {}
        self._next_scan = 0.0
        self._pidfd = None
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)

    def is_alive(self) -> bool:
        stat = _stat(self._pid)
        return bool(stat) and stat[19] == self._started and not int(stat[6]) & _EXITING

    def is_suspended(self) -> bool:
        return _stat(self._pid)[:1] in (["T"], ["t"])

    def scan_if_cheap(self) -> None:
        """On a crowded node a scan takes a while, and the training's cores must not pay for it."""
        if (began := time.monotonic()) >= self._next_scan:
            self.scan()
            self._next_scan = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def scan(self) -> None:
        if self.is_alive():
            self._session = _session(self._pid) or self._session
        known = [pid for pid, started in self._descendants.items() if _started(pid) == started]
        found, waiting = set(), [*known, *([self._pid] if self.is_alive() else [])]
        children_of = (
            _children if os.access(f"/proc/self/task/{os.getpid()}/children", os.R_OK) else _all_children()
        )
        while waiting:
            if (
                (pid := waiting.pop()) not in found
                and pid not in self._others
                and _session(pid) == self._session
            ):
                found.add(pid)
                waiting += children_of(pid)
        pids = found - {self._pid, os.getpid()}
        self._descendants = {pid: started for pid in pids if (started := _started(pid))}

    def signal_rank(self, number: int) -> None:
        if _started(self._pid) == self._started:
            with suppress(OSError):
                os.kill(self._pid, number)

    def signal_thread(self, thread: int, number: int) -> bool:
        """Linux gives a signal to the thread whose id it was sent to, if that thread doesn't block it.

        Returns whether it was sent. It isn't unless the rank has a handler, without which it would die.
        """
        caught = re.search(r"SigCgt:\s*(\w+)", _read(f"/proc/{self._pid}/task/{thread}/status"))
        if caught and int(caught[1], 16) >> (number - 1) & 1 and self.is_alive():
            with suppress(OSError):
                os.kill(thread, number)
                return True
        return False

    def wait_status(self) -> int | None:
        """How the rank ended. Only its parent is sure to learn that, and we are not its parent."""
        for _ in range(10):
            stat = _stat(self._pid)
            if len(stat) > 49 and stat[19] == self._started and int(stat[49]):
                return int(stat[49])
            if self._pidfd is not None:
                with suppress(OSError):
                    info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
                    if struct.unpack_from("Q", info)[0] & _PIDFD_INFO_EXIT:
                        return int(struct.unpack_from("i", info, 60)[0])
            time.sleep(0.01)
        return None

    def end_all(self) -> None:
        self.scan()
        self.signal_rank(signal.SIGKILL)
        deadline = time.monotonic() + _SECONDS_TO_TIDY  # Some free shared memory when their parent has gone.
        while self._descendants and time.monotonic() < deadline:
            time.sleep(0.03)
            self.scan()
        for pid in self._descendants:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def has_only_helpers() -> bool:
    """Whether this process has children, and all of them are our own helper processes."""
    commands = [_read(f"/proc/{pid}/cmdline") for pid in _all_children()(os.getpid())]
    return bool(commands) and all(
        "\0-S\0" in command and "lightning_distinit" in command for command in commands
    )


def _read(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(descriptor, 65_536).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def _stat(pid: int | str) -> list[str]:
    """The fields after the name; none if the process is gone."""
    return _read(f"/proc/{pid}/stat").rpartition(") ")[2].split()


def _started(pid: int) -> str:
    stat = _stat(pid)
    return stat[19] if stat and stat[0] != "Z" else ""


def _session(pid: int) -> str:
    return "".join(_stat(pid)[3:4])


def _entries(folder: str) -> Iterable[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.name for entry in entries if entry.name.isdigit()]
    return ()


def _all_children() -> Callable[[int], list[int]]:
    """For kernels that don't list a task's children: every process is read, once."""
    children = defaultdict(list)
    for pid in _entries("/proc"):
        if stat := _stat(pid):
            children[int(stat[1])].append(int(pid))
    return children.__getitem__


def _children(pid: int) -> list[int]:
    tasks = _entries(f"/proc/{pid}/task")
    return [int(child) for task in tasks for child in _read(f"/proc/{pid}/task/{task}/children").split()]
