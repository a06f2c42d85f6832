"""A socket that carries messages, and never blocks its sender."""

import socket
import struct
import threading
from collections import deque
from contextlib import suppress

from lightning_distinit import deadlines
from lightning_distinit.monitor.messages import Message
from lightning_distinit.monitor.wire import decode, encode

#: In Linux's tcp_info, the milliseconds since data and since an acknowledgement last came.
_LAST_RECEIVED = struct.Struct("52xII")


class Connection:
    """What the socket can't take at once is queued, so no message is ever cut. The owner calls ``flush``."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.timed_out = False
        self.unread = b""
        self._unsent: deque[bytes] = deque()
        self._lock = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def is_silent(self) -> bool:
        """Whether the other host has stopped answering. Its kernel does, however busy its processes are."""
        with suppress(OSError, struct.error):
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)
            return bool(self.timed_out or min(_LAST_RECEIVED.unpack(info)) > 1000 * deadlines.SILENCE)
        return self.timed_out

    def send(self, message: Message) -> bool:
        """Safe in any thread, and in a signal handler. Returns whether everything has been sent."""
        return self.send_line(encode(message))

    def send_line(self, line: bytes) -> bool:
        self._unsent.append(line)
        return self.flush()

    def flush(self) -> bool:
        """Send what is queued, as far as the socket takes it. Returns whether that was everything."""
        # If another thread holds the lock, or the code that a signal has interrupted, it sends ours too.
        while self._unsent and self._lock.acquire(blocking=False):
            try:
                while self._unsent:
                    sent = self.socket.send(self._unsent[0], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                    self._unsent[0] = self._unsent[0][sent:]
                    if not self._unsent[0]:
                        self._unsent.popleft()
            except BlockingIOError:
                return False
            except OSError:  # A peer that has gone shows when we next read.
                self._unsent.clear()
            finally:
                self._lock.release()
        return not self._unsent

    def receive(self) -> list[Message] | None:
        """The whole and valid messages that have come, or ``None`` once the other end has gone."""
        try:
            data = self.socket.recv(65_536)
        except BlockingIOError:
            return []
        except OSError as error:
            self.timed_out = not isinstance(error, ConnectionError)
            return None
        if not data:
            return None
        *lines, self.unread = (self.unread + data).split(b"\n")
        return [message for message in map(decode, lines) if message is not None]


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel probe an idle connection, and never give it up: a link that is down may come back."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 3),
        (socket.TCP_KEEPINTVL, 3),
        (socket.TCP_USER_TIMEOUT, 2**31 - 1),
    ):
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
