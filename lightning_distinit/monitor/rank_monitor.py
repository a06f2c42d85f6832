"""The process beside each rank. It reports for a rank that can't, and ends a rank that won't end itself."""

import selectors
import signal
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning_distinit import console, deadlines
from lightning_distinit.monitor import policies, rank_proxy, snapshot
from lightning_distinit.monitor.connection import Connection
from lightning_distinit.monitor.memory import MemoryWatch
from lightning_distinit.monitor.messages import (
    AtStep,
    CoordinatorLost,
    CtrlCHandled,
    Detach,
    EndingItself,
    EndJob,
    ExitAllowed,
    Exited,
    Exiting,
    Failed,
    Heartbeat,
    Inspect,
    Interrupted,
    JobFinished,
    Leaving,
    Listening,
    Message,
    Notice,
    Ready,
    ReportPosition,
    ScanChildren,
    SignalReceived,
    Silent,
    Snapshot,
    StopReached,
    Suspended,
    SyncedMetrics,
)
from lightning_distinit.monitor.policies import network
from lightning_distinit.monitor.process_tree import ProcessTree
from lightning_distinit.monitor.state import JobState, heartbeat_lag
from lightning_distinit.monitor.step_counter import map_step

#: The signal on which faulthandler writes the rank's stacks to its crash socket.
DUMP_STACKS = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else 0
_SECONDS_FOR_COORDINATOR = 3.0
_SECONDS_TO_DUMP = 0.3
_TICK = 1.0
#: In a larger job, a line from every rank would push a report off the screen.
_MOST_RANKS_THAT_REPEAT = 16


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
        is_interactive: bool,
        world_size: int,
        step_file: int,
    ) -> None:
        self._number, self._host, self._coordinator_host = rank, host, coordinator_host
        self._rank, self._coordinator = Connection(sockets["control"]), Connection(sockets["coordinator"])
        self._status, self._signals, self._crash = sockets["status"], sockets["signals"], sockets["crash"]
        self._coordinator_address = self._coordinator.socket.getpeername()[:2]
        self._tree, self._pid, self._is_interactive = ProcessTree(pid, children), pid, is_interactive
        for raw in (self._status, self._signals, self._crash):
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        # This rank and rank 0, so that we can apply the network's policies when the coordinator is cut off.
        self._job = JobState(2)
        self._job.join(0, coordinator_host)
        self._job.join(rank, host)
        self._own = self._job.ranks[rank]
        self._selector = selectors.DefaultSelector()
        self._timers: dict[str, tuple[float, Callable[[], object]]] = {}
        self._failure: EndJob | None = None
        self._exit_status: int | None = None
        self._crash_report = ""
        self._world_size, self._step, self._listener = world_size, map_step(step_file), 0
        self._memory = MemoryWatch(Path(f"/proc/{pid}"))
        self._loop = snapshot.LoopState()
        self._held_heartbeat: Heartbeat | None = None
        self._has_children = bool(children)
        self._has_coordinator, self._has_rank_0_left = True, False
        self._is_rank_gone = self._is_rank_finishing = self._was_told_to_stop = self._is_done = False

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
        elif not self._failure:
            if self._tree.is_suspended() != self._own.is_suspended:
                self._report(Suspended(not self._own.is_suspended))
            self._memory.sample()
            self._watch_link()

    def _report(self, message: Message) -> None:
        self._job.receive(self._number, message)
        if not isinstance(message, Heartbeat):
            self._send(message)
            return
        self._held_heartbeat = message
        if "heartbeat" not in self._timers:
            self._pass_heartbeat_on()

    def _pass_heartbeat_on(self) -> None:
        if heartbeat := self._held_heartbeat:
            self._held_heartbeat = None
            self._coordinator.send(heartbeat)
            if lag := heartbeat_lag(self._world_size):
                self._after(lag, "heartbeat", self._pass_heartbeat_on)

    def _send(self, message: Message) -> None:
        """To the coordinator, after what has happened before it."""
        self._pass_heartbeat_on()
        self._send_step()
        self._coordinator.send(message)

    def _send_step(self) -> None:
        if self._own.step != self._step[0]:
            self._own.step = self._step[0]
            self._coordinator.send(AtStep(self._own.step))

    def _watch_link(self) -> None:
        if self._number == 0 or (self._has_rank_0_left and self._exit_status is None):
            return
        self._job.ranks[0].run = self._own.run
        self._job.advance(_TICK)
        self._job.receive(0, Silent(is_silent := self._coordinator.is_silent))
        if is_silent and self._exit_status is not None:
            self._release()
            return
        for command in policies.decide(self._job, (network.host_silent, network.outage_stalls_job)):
            self._obey(command)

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
                case SyncedMetrics(names):
                    self._loop = snapshot.LoopState(synced_metrics=names)
                case Listening(thread):
                    self._listener = thread
                case Snapshot(inspection) if inspection:
                    if self._timers.pop(f"inspect {inspection}", None):  # Or we have answered already.
                        self._send(message)
                case Failed(cause) if not self._has_coordinator:
                    self._is_rank_finishing = True
                    self._fail(self._own_failure(cause))
                case _:
                    self._is_rank_finishing |= isinstance(message, Failed | Exiting | StopReached)
                    self._report(message)

    def _read_coordinator(self) -> None:
        messages = self._coordinator.receive()
        if messages is None:
            self._selector.unregister(self._coordinator)
            self._has_coordinator = False
            if self._exit_status is not None or self._is_rank_gone:
                self._release()
            elif self._has_rank_0_left:
                self._rank.send(CoordinatorLost())
            elif not self._coordinator.timed_out:
                # If rank 0 was killed too, it takes a moment to close its sockets.
                self._after(1, "coordinator", self._on_coordinator_gone)
        for message in messages or ():
            self._obey(message)

    def _obey(self, command: Message) -> None:
        match command:
            case EndJob():
                self._fail(command)
            case Notice(text=text):
                console.say(self._number, text)
            case Inspect(number):
                self._rank.send(command)
                self._after(
                    deadlines.ANSWER_IN_PERSON, f"inspect {number}", partial(self._answer_for_rank, command)
                )
            case ExitAllowed(rank):
                self._has_rank_0_left |= rank == 0
                if rank == self._number and not self._waits_for_children():
                    self._release()
            case JobFinished():
                self._release()
            case _:
                self._was_told_to_stop |= isinstance(command, ReportPosition)
                self._rank.send(command)

    def _answer_for_rank(self, inspect: Inspect) -> None:
        """Only faulthandler can still read its stack. The signal for that goes to our own thread in the rank,
        so that it cuts short no system call of the user's."""
        if self._is_rank_gone or self._exit_status is not None or self._is_rank_finishing:
            self._send(Snapshot(inspect.number, snapshot.EXITED if self._is_rank_gone else snapshot.EXITING))
            return
        is_stopped = self._tree.is_suspended()
        state = snapshot.STOPPED if is_stopped else snapshot.HOLDING_GIL

        def answer() -> None:
            self._read_crash()
            self._send(rank_proxy.snapshot_from_dump(inspect.number, state, self._crash_report[start:]))

        start = len(self._crash_report)
        wants_stack = inspect.is_final if is_stopped else inspect.is_thorough
        if not (wants_stack and self._listener and self._tree.signal_thread(self._listener, DUMP_STACKS)):
            answer()
            return
        if is_stopped:
            self._tree.signal_rank(signal.SIGCONT)
        self._after(_SECONDS_TO_DUMP, "dump", answer)

    def _own_failure(self, cause: str) -> EndJob:
        return EndJob(self._number, self._host, cause, step=self._step[0])

    def _on_coordinator_gone(self) -> None:
        try:  # Rank 0 holds the coordinator's port too, so it is alive unless that is closed.
            socket.create_connection(self._coordinator_address, 2).close()
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                self._fail(EndJob(0, self._coordinator_host, "was killed (SIGKILL), and its monitor with it"))
                return
        self._rank.send(CoordinatorLost("The guard's coordinator process has died"))

    def _read_status(self) -> None:
        """The rank sends its status as it exits, and then waits until we answer or close this socket."""
        status = self._receive(self._status)
        if status == b"":
            return
        self._selector.unregister(self._status)
        if status is None:
            self._on_rank_gone()
            return
        self._exit_status = status[0]
        self._tree.scan()
        if self._failure or not self._has_coordinator:
            self._release()
            return
        self._send(Exited(self._exit_status))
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
            self._after(deadlines.NATIVE_EXIT, "kill", self._kill)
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
            self._send(Exited(0))
            self._after(_SECONDS_FOR_COORDINATOR if self._has_coordinator else 0, "release", self._release)
            return
        # A scheduler's SIGTERM to the whole job stays pending here, as we block all signals.
        was_told = self._was_told_to_stop or signal.SIGTERM in signal.sigpending()
        failure = self._own_failure(
            rank_proxy.manner_of_death(status, self._crash_report, was_told, self._memory)
        )
        last_word = rank_proxy.aborted_in_collective(self._crash_report)
        self._send(replace(last_word, loop=self._loop) if last_word else Interrupted())
        kind = rank_proxy.kind_of_death(status, was_told, self._memory)
        self._send(Failed(failure.cause, 1, rank_proxy.crash_summary(self._crash_report), kind))
        patience = deadlines.ANSWER + heartbeat_lag(self._world_size) + 1 if last_word else 1
        self._after(patience if self._has_coordinator else 0, "fail", lambda: self._fail(failure))

    def _read_signals(self) -> None:
        numbers = self._receive(self._signals)
        if numbers is None:
            self._selector.unregister(self._signals)
        for number in numbers or b"":
            self._rank.send(SignalReceived(number))
            self._was_told_to_stop |= number == signal.SIGTERM
            if number == signal.SIGINT and self._own.run.watches_ctrl_c:
                self._send(Interrupted())
                stuck = Failed(
                    "was interrupted (Ctrl-C) and did not respond", 128 + signal.SIGINT, kind="interrupt"
                )
                self._once_after(deadlines.CTRL_C, "ctrl-c", lambda: self._send(stuck))  # noqa: B023

    def _read_crash(self) -> None:
        while text := self._receive(self._crash):
            self._crash_report += text.decode(errors="replace")
        if text is None and self._crash in self._selector.get_map():
            self._selector.unregister(self._crash)

    def _fail(self, failure: EndJob) -> None:
        if self._failure:
            return
        self._failure = failure
        self._tick()
        self._send_step()
        if failure.told_by < 0 or (
            failure.told_by != self._number and self._world_size <= _MOST_RANKS_THAT_REPEAT
        ):
            report = rank_proxy.crash_summary(self._crash_report) if failure.told_by < 0 else ""
            report += failure.traceback if failure.rank == self._number else ""
            console.write(
                f"{report}[rank {self._number}] lightning-distinit: ending the job: {failure.summary}\n"
            )
        self._tree.signal_rank(signal.SIGCONT)
        if self._is_rank_gone or self._exit_status is not None:
            self._release()
        elif self._is_interactive:  # The interpreter holds the user's work. Only its present call must end.
            self._rank.send(CoordinatorLost())
            self._rank.send(Detach())
            if self._own.is_in_run:
                self._tree.signal_rank(signal.SIGINT)
            self._is_done = True
        else:
            self._rank.send(failure)
            # A rank that is saving, stopping or exiting may hold the GIL for a long time.
            has_work = self._own.is_saving or self._own.exception or self._is_rank_finishing
            self._after(deadlines.EXIT_WORK if has_work else deadlines.RESPOND, "kill", self._kill)

    def _kill(self) -> None:
        self._tree.end_all()
        self._is_done = True

    def _receive(self, connection: socket.socket) -> bytes | None:
        """Empty if the rank has sent nothing yet; ``None`` if it will send no more.

        A child that C code has forked has the rank's handlers and sockets, so the sender is checked.
        """
        try:
            data, credentials, _, _ = connection.recvmsg(65_536, socket.CMSG_SPACE(12), socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""
        except OSError:
            return None
        if not data or not credentials or struct.unpack_from("i", credentials[0][2])[0] in (self._pid, 0):
            return data or None
        if connection is self._status:
            with suppress(OSError):
                connection.send(bytes(len(data)))  # Let the child exit.
        return b""
