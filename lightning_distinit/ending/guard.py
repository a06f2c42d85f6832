"""The guard, as the rank sees it: what it reports to its sentinel, and how it ends when told to."""

import atexit
import faulthandler
import logging
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NoReturn

from lightning_distinit import upstream
from lightning_distinit.ending import exit_status, symptoms, workers
from lightning_distinit.ending.enlisting import Channels, enlist
from lightning_distinit.ending.helpers.referee import SECONDS_TO_RAISE_TOGETHER, STOPPED_STATUS
from lightning_distinit.ending.helpers.sentinel import DUMP_STACKS, SECONDS_TO_END_ITSELF
from lightning_distinit.ending.helpers.wire import Message
from lightning_distinit.ending.signals import Signals, unblock_after_fork
from lightning_distinit.ending.stopping import Agreement, Stop
from lightning_distinit.launch import Launch
from lightning_distinit.rendezvous.arrival import Exchange

_log = logging.getLogger("lightning_distinit")
_BEAT = 0.25
_SECONDS_TO_FLUSH = 2.5
_SECONDS_FOR_CAUSE = 2.0
_SECONDS_FOR_CAUSE_OF_EXIT = 7.0


@dataclass(frozen=True)
class Terms:
    """What holds for one run."""

    stop_signals: Mapping[int, str] = field(default_factory=dict)
    """The reason for a stop that each signal gives."""
    patience: Mapping[str, float] = field(default_factory=dict)
    """For each reason, the seconds that the ranks have to reach the agreed point."""
    stall_timeout: float = 0.0
    has_steps: bool = True
    """Without steps, only a rank that keeps another waiting in a collective has stalled."""
    flush: Callable[[], None] = lambda: None
    """Called from another thread, with little time, when the job has failed."""


class Guard:
    def __init__(self, channels: Channels, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._channels, self._send = channels, channels.control.send
        self.agreement = Agreement(self._send)
        self.ticks = 0
        """Whoever makes progress adds one."""
        self._terms = Terms()
        self._signals = Signals(channels.signals, self.request_stop, self._saw_ctrl_c)
        self._failure: Message | None = None
        self._has_failure, self._has_raise_verdict, self._is_idle = (threading.Event() for _ in range(3))
        self._is_idle.set()
        self._is_in_run = self._is_handling = self._raised_together = self._is_exiting = self._has_stopped = (
            False
        )
        self._has_hub, self._is_closed, self._someone_is_leaving = True, False, False
        self._ctrl_c_at = 0.0
        self._dumps_crashes = not faulthandler.is_enabled()
        exit_status.report_to(channels.status)
        if self._dumps_crashes:
            faulthandler.enable(channels.crash.fileno(), all_threads=False)
        self.hook_exceptions()
        atexit.register(self._at_exit)
        threading.Thread(target=self._listen, name="distinit-guard", daemon=True).start()

    @property
    def is_whole(self) -> bool:
        return self._has_hub

    def begin_run(self, terms: Terms) -> None:
        self._terms, self._is_in_run, self._is_handling, self._has_stopped = terms, True, False, False
        self._has_raise_verdict.clear()
        self.agreement.begin_run()
        self._signals.take(terms.stop_signals)
        workers.shield(True)
        if terms.stall_timeout:
            faulthandler.register(DUMP_STACKS, 2, all_threads=True)
        ctrl_c = self._signals.handles(signal.SIGINT)
        self._send("watch", reasons=terms.stop_signals, patience=terms.patience, ctrl_c=ctrl_c)
        self._send(
            "run", run=self.agreement.run, stall_timeout=terms.stall_timeout, has_steps=terms.has_steps
        )

    def end_run(self) -> None:
        """After the run, and after the framework's handling of any exception."""
        if not self._is_in_run:
            return
        self._is_in_run = self._is_handling = False
        workers.shield(False)
        self._send("ran")
        if not self._has_stopped:  # Otherwise a second signal must not spoil the exit.
            self._signals.give_back()

    def prepare_fork(self) -> None:
        self._signals.block_for_fork()

    def look_for_children(self) -> None:
        self._send("look")

    def request_stop(self, reason: str) -> None:
        if self._has_stopped:
            return
        if self._has_hub:
            self._send("stop", reason=reason, patience=self._terms.patience[reason])
        else:
            self.agreement.stop_alone(Stop(self.rank, socket.gethostname(), reason))

    def note_stop(self) -> None:
        """The rank has come to the agreed point, and will exit when it has saved."""
        self._has_stopped = True
        workers.hurry(True)
        threading.Thread(target=self._exit_after_main_thread, name="distinit-exit", daemon=True).start()

    def note_exception(self, error: BaseException) -> None:
        """An exception is leaving the run. If another rank's end has caused it, this doesn't return."""
        self.wait_for_cause(error)
        if self._is_in_run and not self._is_handling:
            self._is_handling = True
            workers.hurry(True)
            facts = {"text": symptoms.summary(error), "trace": symptoms.trace(error)}
            self._send("raised", collectives=upstream.collectives_so_far(), **facts)

    def may_use_collectives(self) -> bool:
        """Not while handling an exception that the other ranks don't have: they would never answer."""
        if not self._is_handling or not self._has_hub:
            return True
        self._has_raise_verdict.wait(SECONDS_TO_RAISE_TOGETHER + 2)
        return self._raised_together and self._has_raise_verdict.is_set()

    def hold_if_failed(self) -> None:
        if self._failure is not None and not self._is_exiting:
            self._hold()

    @contextmanager
    def saving(self) -> Iterator[None]:
        self.hold_if_failed()
        self._is_idle.clear()
        self._send("saving", is_saving=True)
        try:
            yield
        finally:
            self._send("saving", is_saving=False)
            self._is_idle.set()

    def hook_exceptions(self) -> None:
        """Become the outermost ``sys.excepthook``. ``init_process_group`` adds one of its own."""
        if not isinstance(sys.excepthook, _Hook):
            sys.excepthook = _Hook(sys.excepthook)

    def close(self, *, in_fork: bool = False) -> None:
        """Leave the job as a healthy rank. A forked child only lets go of what it inherited."""
        self._is_closed = True
        if not in_fork:
            self._send("departing")
            exit_status.report_now(0)
        exit_status.report_to(None)
        self._signals.give_back()
        if self._dumps_crashes:
            faulthandler.disable()
        self._channels.close()

    def on_uncaught(self, error: BaseException, show: Callable[[], None]) -> None:
        if self._is_exiting or symptoms.is_interactive():
            show()
            return
        self.wait_for_cause(error)
        self._is_exiting = True
        text = symptoms.summary(error)
        self._send("failed", text=text)
        self._has_failure.wait(2)
        first = self._failure or {"rank": self.rank}
        if first["rank"] == self.rank or first["text"] != f"raised {text}":  # The same error is shown once.
            show()

    def wait_for_cause(self, error: BaseException) -> None:
        """If another rank's end has caused the error, this doesn't return."""
        if symptoms.is_broken_collective(error) and self._has_hub and self.world_size > 1:
            self._has_failure.wait(_SECONDS_FOR_CAUSE)
            if self._someone_is_leaving:  # Its status comes only at the very end of its exit.
                self._has_failure.wait(_SECONDS_FOR_CAUSE_OF_EXIT - _SECONDS_FOR_CAUSE)
        self.hold_if_failed()

    def _hold(self) -> NoReturn:
        """Do nothing more. The guard's thread is ending the process."""
        while True:
            with suppress(BaseException):
                time.sleep(60)

    def _saw_ctrl_c(self) -> None:
        self._ctrl_c_at = time.monotonic()
        self._send("ctrl-c seen")

    def _at_exit(self) -> None:
        if not self._is_closed:
            self._send("leaving")
            if self._has_stopped:
                self._signals.ignore()

    def _exit_after_main_thread(self) -> None:
        """A thread that isn't a daemon would keep a stopped job alive."""
        threading.main_thread().join()
        time.sleep(SECONDS_TO_END_ITSELF)
        if self._has_stopped and any(t.is_alive() and not t.daemon for t in threading.enumerate()):
            self._exit(STOPPED_STATUS)

    def _listen(self) -> None:
        control, readable = self._channels.control, select.poll()
        readable.register(control, select.POLLIN)
        waiting = symptoms.Waiting()
        while not self._is_closed:
            messages = control.receive() if readable.poll(_BEAT * 1000) else []
            if messages is None and not self._is_closed:
                self._channels.hub.send("exited", status=0)
                self._go_alone("The guard's sentinel process has died")
                return
            for message in messages or ():
                self._hear(message)
            is_watched = self._is_handling or self._has_raise_verdict.is_set() or self.agreement.is_pending
            if self._is_in_run and (self._terms.stall_timeout or is_watched):
                progress = [upstream.collectives_so_far(), self.ticks]
                waits = (
                    {}
                    if self._terms.has_steps
                    else {"waited": waiting.seconds(), "queued": symptoms.queued_on_gpu()}
                )
                self._send("beat", progress=progress, is_debugging=symptoms.is_in_debugger(), **waits)

    def _hear(self, message: Message) -> None:
        match message["kind"]:
            case "failure":
                self._end(message)
            case "where" | "stop at":
                self.agreement.hear(message)
            case "raised":
                self._raised_together = message["together"]
                self._has_raise_verdict.set()
            case "leaving":
                self._someone_is_leaving = True
            case "farewell":
                self._is_closed = True
            case "alone":
                self._go_alone(message.get("warning"))
            case "ctrl-c":
                was_seen = time.monotonic() - self._ctrl_c_at < 1
                if was_seen or not self._signals.handles(signal.SIGINT) or symptoms.is_in_debugger():
                    self._send("ctrl-c seen")

    def _go_alone(self, warning: str | None) -> None:
        self._has_hub = False
        self.agreement.stop_alone(None)
        if warning:
            _log.warning(
                "lightning-distinit: %s. Training goes on, but a failure may now hang the job.", warning
            )

    def _end(self, failure: Message) -> None:
        deadline = time.monotonic() + SECONDS_TO_END_ITSELF
        self._send("ending")
        self._failure = failure
        self._has_failure.set()
        if not self._is_exiting:
            flusher = threading.Thread(target=_quietly, args=(self._terms.flush,), daemon=True)
            with suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                flusher.start()
                flusher.join(_SECONDS_TO_FLUSH)
            self._is_idle.wait(max(0.0, deadline - time.monotonic()))
            if multiprocessing.parent_process():  # The parent reports the first rank to exit.
                time.sleep(1)
        # A rank that has raised exits by itself, with the user's exit work, unless a thread holds it back.
        while self._is_exiting and time.monotonic() < deadline:
            if symptoms.is_in_debugger():
                self._is_closed = True
                self._send("debugging")
                return
            time.sleep(0.1)
        self._exit(failure["status"])

    def _exit(self, status: int) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            _quietly(getattr(stream, "flush", str))
        os._exit(status)


class _Hook:
    def __init__(self, earlier: Callable[..., Any]) -> None:
        self._earlier = earlier

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Libraries also call the hook to display an exception that they have caught. Only Python
        # itself sets last_value first.
        if current is None or getattr(sys, "last_value", None) is not error:
            self._earlier(kind, error, trace)
        else:
            current.on_uncaught(error, lambda: self._earlier(kind, error, trace))


current: Guard | None = None


def join(launch: Launch, exchange: Exchange, children: list[int], *, is_wanted: bool) -> str | None:
    """See to it that all ranks have a guard, or none. Returns a notice if they can't have one."""
    global current
    if current is not None and launch.world_size < current.world_size:  # A rank goes on alone for a while.
        return None
    is_wanted = is_wanted and exit_status.is_supported()
    is_ready = current is not None and current.is_whole and current.world_size == launch.world_size
    all_want, all_ready = exchange(
        [is_wanted, is_ready], lambda sent: [list(map(all, zip(*sent, strict=True)))] * len(sent)
    )
    if not (all_want and all_ready):
        leave()
    if not all_want or all_ready:
        return None
    channels = enlist(launch, exchange, children)
    if isinstance(channels, str):
        return (
            f"The failure guard is off, and with it any stall_timeout and preemption_checkpoint: {channels}."
            " Let the nodes reach each other's ports, or pass failure_guard=False."
        )
    current = Guard(channels, launch.rank, launch.world_size)
    return None


def leave(*, in_fork: bool = False) -> None:
    global current
    if current is not None:
        current.close(in_fork=in_fork)
        current = None


def _quietly(action: Callable[[], object]) -> None:
    with suppress(Exception):
        action()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: current.prepare_fork() if current else None,
        after_in_child=lambda: leave(in_fork=True),
        after_in_parent=lambda: current.look_for_children() if current else None,
    )
    os.register_at_fork(after_in_child=unblock_after_fork, after_in_parent=unblock_after_fork)
