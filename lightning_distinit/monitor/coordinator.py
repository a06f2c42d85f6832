"""The process beside rank 0. It holds one connection for each rank, and sends what the policies decide."""

import resource
import selectors
import socket
import time
from contextlib import suppress

from lightning_distinit.monitor import policies
from lightning_distinit.monitor.connection import Connection, keep_alive
from lightning_distinit.monitor.messages import (
    Awaited,
    EndJob,
    ExitAllowed,
    Failed,
    Heartbeat,
    Hello,
    JobFinished,
    Message,
    Notice,
    Ready,
    Silent,
)
from lightning_distinit.monitor.outcome import OutcomeFile
from lightning_distinit.monitor.state import JobState
from lightning_distinit.monitor.wire import encode

_TICK, _LARGE_JOBS_TICK = 0.2, 0.5
_SECONDS_BETWEEN_SILENCE_CHECKS = 2.0
_SECONDS_BETWEEN_OUTCOMES = 30.0
#: The policies look at every rank, so in a large job they must not run after every message.
_SHARE_FOR_POLICIES = 0.03
#: Waking up costs more than reading a message, so a large job's heartbeats are read in batches.
_SECONDS_TO_COLLECT = 0.02
_SECONDS_TO_JOIN = 60.0
_LONGEST_HELLO = 1024
_SPARE_CONNECTIONS = 64


class Coordinator:
    """A connection counts for nothing until it has sent the job's secret."""

    def __init__(self, listener: socket.socket, secret: str, world_size: int) -> None:
        self._listener, self._secret, self._world_size = listener, secret, world_size
        self._job = JobState(world_size)
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[Connection, None] = {}  # The oldest first.
        self._rank_of: dict[Connection, int] = {}
        self._connection_of: dict[int, Connection] = {}
        self._joined: set[int] = set()
        self._backlogged: set[Connection] = set()
        self._checked_at = self._written_at = 0.0
        self._outcome, self._written_for = OutcomeFile(), self._job.report_to

    def serve(self) -> None:
        """Returns when every rank that has joined is gone."""
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        ticked, next_decision, has_news = time.monotonic(), 0.0, False
        tick = _LARGE_JOBS_TICK if self._job.lag else _TICK
        while self._is_needed():
            timeout = min(tick, max(0.0, next_decision - time.monotonic())) if has_news else tick
            for key, _ in self._selector.select(timeout):
                if not isinstance(key.fileobj, Connection):
                    self._accept()
                elif key.fileobj.fileno() >= 0:
                    has_news |= self._read(key.fileobj)
            if (elapsed := time.monotonic() - ticked) >= tick:
                ticked, has_news = ticked + elapsed, True
                self._job.advance(min(elapsed, 1.0))  # Time spent suspended doesn't count.
                self._backlogged = {connection for connection in self._backlogged if not connection.flush()}
                self._check_silence()
            if has_news and (time.monotonic() >= next_decision or not self._rank_of):
                has_news, next_decision = False, time.monotonic() + self._decide()
            if self._job.lag and len(self._joined) == self._world_size:
                time.sleep(_SECONDS_TO_COLLECT)
        self._outcome.write(self._job)

    def _decide(self) -> float:
        """Returns the seconds that should pass before the next call."""
        began = time.thread_time()
        commands = list(policies.decide(self._job))
        pause = 0.0 if commands else min(1.0, (time.thread_time() - began) / _SHARE_FOR_POLICIES)
        # The file comes first: once a rank has heard of the end, a scheduler may kill this process.
        is_due = self._job.now - self._written_at > _SECONDS_BETWEEN_OUTCOMES
        has_changed = any(isinstance(command, EndJob | JobFinished | Notice) for command in commands)
        if is_due or has_changed or self._written_for is not self._job.report_to:
            self._written_at, self._written_for = self._job.now, self._job.report_to
            self._outcome.write(self._job)
        if (problem := self._outcome.problem) and problem not in self._job.said:
            commands.insert(0, Notice(self._job.speaker, problem, problem))
            self._job.record(commands[0])
        for command in commands:
            self._deliver(command)
        return pause

    def _is_needed(self) -> bool:
        if 0 not in self._joined and self._job.now < _SECONDS_TO_JOIN:
            return True  # Another rank may have come and gone already, if it couldn't start its monitor.
        if self._job.failure or self._job.is_finished:
            return not all(connection.is_silent for connection in self._rank_of)
        return bool(self._rank_of)

    def _check_silence(self) -> None:
        if self._job.now - self._checked_at >= _SECONDS_BETWEEN_SILENCE_CHECKS:
            self._checked_at = self._job.now
            for connection, rank in self._rank_of.items():
                state, is_silent = self._job.ranks.get(rank), connection.is_silent
                if state and is_silent != (state.silent_since is not None):
                    self._job.receive(rank, Silent(is_silent))

    def _accept(self) -> None:
        try:
            connection = Connection(self._listener.accept()[0])
        except OSError:
            if self._strangers:  # Out of descriptors, perhaps.
                self._drop(next(iter(self._strangers)))
            return
        connection.socket.setblocking(False)
        self._strangers[connection] = None
        self._selector.register(connection, selectors.EVENT_READ)
        if len(self._strangers) > self._world_size - len(self._joined) + _SPARE_CONNECTIONS:
            self._drop(next(iter(self._strangers)))

    def _read(self, connection: Connection) -> bool:
        """Returns whether anything has come that can't wait for the next tick."""
        messages = connection.receive()
        if connection in self._strangers:
            if messages and self._admit(connection, messages[0]):
                del self._strangers[connection]
            elif messages != [] or len(connection.unread) > _LONGEST_HELLO:
                self._drop(connection)
            return False
        rank = self._rank_of[connection]
        if messages is None:
            killed = Failed("was killed (SIGKILL), and its monitor with it")
            messages = [Silent(True) if connection.timed_out else killed]
            self._drop(connection)
        for message in messages:
            self._job.receive(rank, message)
        return not all(isinstance(message, Heartbeat) for message in messages)

    def _admit(self, connection: Connection, hello: Message) -> bool:
        if (
            not (isinstance(hello, Hello) and _is_equal(hello.secret, self._secret))
            or hello.rank in self._joined
        ):
            return False
        keep_alive(connection.socket)
        self._rank_of[connection], self._connection_of[hello.rank] = hello.rank, connection
        self._joined.add(hello.rank)
        self._job.join(hello.rank, hello.host)
        for message in filter(None, (Ready(), self._job.failure)):
            self._send(hello.rank, encode(message))
        return True

    def _drop(self, connection: Connection) -> None:
        self._strangers.pop(connection, None)
        if connection in self._rank_of:
            del self._connection_of[self._rank_of.pop(connection)]
        self._selector.unregister(connection)
        connection.socket.close()

    def _deliver(self, command: Message) -> None:
        if isinstance(command, Notice) or (isinstance(command, ExitAllowed) and command.rank != 0):
            ranks = [command.rank]
        elif isinstance(command, Awaited):
            ranks = [0]
        else:  # Rank 0 is last: once it has heard, it may exit and have its node cleared of this process.
            ranks = sorted(self._connection_of, reverse=True)
        line = encode(command)
        for rank in ranks:
            self._send(rank, line)

    def _send(self, rank: int, line: bytes) -> None:
        if (connection := self._connection_of.get(rank)) and not connection.send_line(line):
            self._backlogged.add(connection)


def _is_equal(given: str, secret: str) -> bool:
    """Takes as long wherever they differ. ``hmac`` would load OpenSSL, a quarter of this process's memory."""
    return sum(ord(a) ^ ord(b) for a, b in zip(given, secret, strict=False)) == 0 and len(given) == len(
        secret
    )
