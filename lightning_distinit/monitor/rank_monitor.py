"""The process beside each rank. It reports for a rank that can't, and ends a rank that won't end itself."""

import os
import re
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from lightning_distinit import deadlines
from lightning_distinit.monitor.connection import Connection
from lightning_distinit.monitor.messages import (
    CoordinatorLost,
    CtrlCHandled,
    Detach,
    EndingItself,
    EndJob,
    ExitAllowed,
    Exited,
    Failed,
    JobFinished,
    Leaving,
    Ready,
    RunStarted,
    ScanChildren,
    SignalReceived,
)
from lightning_distinit.monitor.process_tree import ProcessTree

#: The signal on which a rank prints its Python stacks.
DUMP_STACKS = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else 0
_SECONDS_FOR_COORDINATOR = 3.0
_TICK = 1.0


class RankMonitor:
    """An event loop over five sockets: messages with the rank and with the coordinator, and the rank's exit
    status, signal numbers and crash report, which C code writes without the GIL."""

    def __init__(
        self,
        sockets: Mapping[str, socket.socket],
        rank: int,
        host: str,
        pid: int,
        children: Sequence[int],
        coordinator_host: str,
    ) -> None:
        self._number, self._host, self._coordinator_host = rank, host, coordinator_host
        self._rank, self._coordinator = Connection(sockets["control"]), Connection(sockets["coordinator"])
        self._status, self._signals, self._crash = sockets["status"], sockets["signals"], sockets["crash"]
        self._coordinator_address = self._coordinator.socket.getpeername()[:2]
        self._tree = ProcessTree(pid, children)
        self._selector = selectors.DefaultSelector()
        self._timers: dict[str, tuple[float, Callable[[], object]]] = {}
        self._printers: list[threading.Thread] = []
        self._run = RunStarted(0)
        self._failure: EndJob | None = None
        self._exit_status: int | None = None
        self._crash_report = ""
        self._has_children = bool(children)
        self._has_coordinator, self._has_rank_0_left = True, False
        self._is_rank_gone = self._is_done = False

    def serve(self) -> None:
        for source, reader in (
            (self._rank, self._read_rank),
            (self._coordinator, self._read_coordinator),
            (self._status, self._read_status),
            (self._signals, self._read_signals),
            (self._crash, self._read_crash),
        ):
            self._selector.register(source, selectors.EVENT_READ, reader)
        self._rank.send(Ready())
        self._tick()
        while not self._is_done:
            soonest = min(due for due, _ in self._timers.values())
            events = self._selector.select(max(0.0, soonest - time.monotonic()))
            # The rank's last messages come before its exit status.
            for key, _ in sorted(events, key=lambda event: event[0].fileobj is self._status):
                key.data()
            for name, (due, action) in list(self._timers.items()):
                if due <= time.monotonic() and self._timers.get(name) == (due, action):
                    del self._timers[name]
                    action()
            if not (self._rank.flush() & self._coordinator.flush()):
                self._after(0.05, "flush", lambda: None)
        for printer in self._printers:
            printer.join(1)

    def _after(self, seconds: float, name: str, action: Callable[[], object]) -> None:
        self._timers[name] = (time.monotonic() + seconds, action)

    def _once_after(self, seconds: float, name: str, action: Callable[[], object]) -> None:
        self._timers.setdefault(name, (time.monotonic() + seconds, action))

    def _tick(self) -> None:
        self._after(0.05 if self._failure else _TICK, "tick", self._tick)
        if self._failure:
            self._tree.scan()
        else:
            self._tree.scan_if_cheap()
        if not self._tree.is_alive():  # A child that C code has forked may be holding the sockets open.
            self._once_after(0.05, "gone", self._on_rank_gone)

    def _read_rank(self) -> None:
        messages = self._rank.receive()
        if messages is None:
            self._selector.unregister(self._rank)
        for message in messages or ():
            match message:
                case ScanChildren():
                    self._once_after(0.02, "scan", self._tree.scan)
                case Leaving():
                    self._has_children = False
                case CtrlCHandled():
                    self._timers.pop("ctrl-c", None)
                case EndingItself(seconds):
                    self._after(seconds + 1, "kill", self._kill)
                case Detach():
                    self._is_done = True
                case Failed(cause) if not self._has_coordinator:
                    self._fail(EndJob(self._number, self._host, cause))
                case _:
                    if isinstance(message, RunStarted):
                        self._run = message
                    self._coordinator.send(message)

    def _read_coordinator(self) -> None:
        messages = self._coordinator.receive()
        if messages is None:
            self._selector.unregister(self._coordinator)
            self._has_coordinator = False
            if self._exit_status is not None or self._is_rank_gone:
                self._release()
            elif self._has_rank_0_left:
                self._rank.send(CoordinatorLost())
            else:  # If rank 0 was killed too, it takes a moment to close its sockets.
                self._after(0 if self._coordinator.timed_out else 1, "coordinator", self._on_coordinator_gone)
        for message in messages or ():
            match message:
                case EndJob():
                    self._fail(message)
                case ExitAllowed(rank):
                    self._has_rank_0_left |= rank == 0
                    if rank == self._number and not self._waits_for_children():
                        self._release()
                case JobFinished():
                    self._release()
                case _:
                    self._rank.send(message)

    def _on_coordinator_gone(self) -> None:
        cause = f"can't be reached from {self._host}: a node or link is down"
        if not self._coordinator.timed_out:
            with suppress(
                OSError
            ):  # Rank 0 holds the coordinator's port too, so it is alive if that is open.
                socket.create_connection(self._coordinator_address, 2).close()
                self._rank.send(CoordinatorLost("The guard's coordinator process has died"))
                return
            cause = "was killed (SIGKILL), and its monitor with it"
        self._fail(EndJob(0, self._coordinator_host, cause))

    def _read_status(self) -> None:
        """The rank sends its status as it exits, and then waits until we close this socket."""
        status = _receive(self._status)
        self._selector.unregister(self._status)
        if not status:
            self._on_rank_gone()
            return
        self._exit_status = status[0]
        self._tree.scan()
        if self._failure or not self._has_coordinator:
            self._release()
            return
        self._coordinator.send(Exited(self._exit_status))
        if not self._waits_for_children():
            self._after(_SECONDS_FOR_COORDINATOR, "release", self._release)

    def _waits_for_children(self) -> bool:
        """Where this rank has started others, its status is the job's, so it must be the last to go."""
        return self._has_children and self._exit_status == 0

    def _release(self) -> None:
        """Let the rank finish its exit."""
        if self._failure is None:
            self._rank.send(Detach())
            self._is_done = True
        elif self._exit_status and not self._is_rank_gone:
            self._status.close()
            self._after(deadlines.RESPOND, "kill", self._kill)
        else:  # It has gone, or is about to report success for a job that has failed.
            self._kill()

    def _on_rank_gone(self) -> None:
        if self._is_rank_gone:
            return
        self._is_rank_gone = True
        if self._failure or self._exit_status is not None:
            self._release()
            return
        status = None if self._tree.is_alive() else self._tree.wait_status()
        self._read_crash()
        if status == 0 or self._tree.is_alive():  # If it lives, it has become another program.
            self._exit_status = 0
            self._coordinator.send(Exited(0))
            self._after(_SECONDS_FOR_COORDINATOR if self._has_coordinator else 0, "release", self._release)
            return
        failure = EndJob(self._number, self._host, _manner_of_death(status, self._crash_report))
        self._coordinator.send(Failed(failure.cause))
        self._after(1 if self._has_coordinator else 0, "fail", lambda: self._fail(failure))

    def _read_signals(self) -> None:
        numbers = _receive(self._signals)
        if numbers is None:
            self._selector.unregister(self._signals)
        for number in numbers or b"":
            self._rank.send(SignalReceived(number))
            if number == signal.SIGINT and self._run.watches_ctrl_c:
                stuck = Failed("was interrupted (Ctrl-C) and did not respond", 128 + signal.SIGINT)
                self._once_after(deadlines.CTRL_C, "ctrl-c", lambda: self._coordinator.send(stuck))  # noqa: B023

    def _read_crash(self) -> None:
        while text := _receive(self._crash):
            self._crash_report += text.decode(errors="replace")
        if text is None and self._crash in self._selector.get_map():
            self._selector.unregister(self._crash)

    def _fail(self, failure: EndJob) -> None:
        if self._failure:
            return
        self._failure = failure
        self._tick()
        report = self._crash_report + (failure.traceback if failure.rank == self._number else "")
        cause = f"rank {failure.rank} on {failure.host} {failure.cause}"
        self._print(f"{report}[rank {self._number}] lightning-distinit: ending the job: {cause}\n")
        self._tree.signal_rank(signal.SIGCONT)
        if self._number in failure.stacks:
            time.sleep(0.1 + 0.1 * failure.stacks.index(self._number))  # The ranks may share their output.
            self._print(f"The Python stacks of rank {self._number}:\n")
            time.sleep(0.02)
            self._tree.signal_rank(DUMP_STACKS)
            time.sleep(0.1)
        if self._is_rank_gone or self._exit_status is not None:
            self._release()
        else:
            self._rank.send(failure)
            self._after(deadlines.RESPOND, "kill", self._kill)

    def _kill(self) -> None:
        self._tree.end_all()
        self._is_done = True

    def _print(self, text: str) -> None:
        """From a thread, since a pipe that nobody reads must not keep the job alive."""
        printer = threading.Thread(target=_write, args=(text.encode(errors="backslashreplace"),), daemon=True)
        printer.start()
        printer.join(0.2)
        self._printers.append(printer)


def _write(text: bytes) -> None:
    with suppress(OSError):
        os.write(2, text)


def _receive(connection: socket.socket) -> bytes | None:
    """Empty if there is nothing yet; ``None`` if there will be no more."""
    try:
        return connection.recv(65_536, socket.MSG_DONTWAIT) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


def _manner_of_death(status: int | None, crash_report: str) -> str:
    crash = re.match(r"Fatal Python error: (.*)", crash_report)
    if status is None:
        return f"crashed: {crash[1]}" if crash else "died without a word: SIGKILL or another fatal signal"
    if not os.WIFSIGNALED(status):
        return f"exited with status {os.WEXITSTATUS(status)}"
    number = os.WTERMSIG(status)
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    detail = "perhaps for lack of memory" if number == signal.SIGKILL else signal.strsignal(number)
    return f"was killed by {name} ({detail})"
