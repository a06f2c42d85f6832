"""Stores on which the ranks post their records, choose who reports, and hear the status.

The usual board is the job's own store. Ranks that can't reach it look for each other at *desks*: spare
stores on their own node and on the job's first nodes. Every store call can block, so each board has a thread.
"""

import os
import secrets
import threading
import time
from contextlib import suppress
from datetime import timedelta
from itertools import islice

from torch.distributed import PrefixStore, Store, TCPStore

from lightning_distinit.doctor.chart import Chart
from lightning_distinit.doctor.records import Record
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch, detect
from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.ports import port_for_name
from lightning_distinit.launch.process import inspect_process
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous import arrival
from lightning_distinit.rendezvous.store import Door, is_hosted_by_agent

_SECONDS_UNTIL_SILENT = 2.0
_DESK_HOSTS = 3
_NAME = secrets.token_hex(8)  # Not the rank, which two processes may claim.


class Board:
    def __init__(self, door: Door, prefix: str, chart: Chart, *, is_desk: bool) -> None:
        self.prefix, self._chart = prefix, chart
        self.records: dict[int, Record] = {}
        self.reporter = ""
        self.status: int | None = None
        self.has_told = self.have_all_heard = self.is_lost = False
        self.is_reading = chart.record.rank == 0
        self.is_claiming = False
        self._answered_at: float | None = None
        self._posted, self._read = -1, 0
        self._wake = threading.Event()
        threading.Thread(target=self._serve, args=(door, is_desk), name="distinit-board", daemon=True).start()

    @property
    def is_live(self) -> bool:
        return self._answered_at is not None and time.monotonic() - self._answered_at < _SECONDS_UNTIL_SILENT

    def hurry(self) -> None:
        self._wake.set()

    def _serve(self, door: Door, is_desk: bool) -> None:
        pause = 0.05 + self._chart.record.world_size / 2000  # One thread of rank 0 answers all ranks.
        while (found := door.answer(self.prefix if is_desk else None)) is None:
            time.sleep(pause)
        store = PrefixStore(self.prefix, found)
        with suppress(RuntimeError, ValueError, TypeError):  # The store has closed, or holds nonsense.
            while True:
                self._sync(store)
                self._answered_at = time.monotonic()
                self._wake.wait(pause)
                self._wake.clear()
        self.is_lost, self._answered_at = True, None

    def _sync(self, store: Store) -> None:
        record = self._chart.record
        if record.revision != self._posted:
            store.set(f"record/{record.rank}", record.to_json())
            store.append("news", f"{record.rank} ")  # type: ignore[attr-defined]
            self._posted = record.revision
        if self.is_reading:
            news = store.get("news")
            keys = [f"record/{int(rank)}" for rank in set(news[self._read :].split())]
            for text in store.multi_get(keys) if keys else ():
                other = Record.from_json(text)
                self.records[other.rank] = other
            self._read = len(news)
        if not self.reporter and (self.is_claiming or store.check(["reporter"])):
            self.reporter = store.compare_set("reporter", "", _NAME).decode()
        if self.status is None and self.reporter and store.check(["status"]):
            self.status = int(store.get("status"))
        if self.status is not None:
            if not self.has_told:
                store.set("status", str(self.status))
                store.set(f"heard/{record.rank}", "yes")
                store.compare_set("reporter", "", _NAME)  # Its answer shows that those have arrived.
                self.has_told = True
            if self.is_reading:
                alive = [rank for rank, other in self.records.items() if other.is_final]
                self.have_all_heard = store.check([f"heard/{rank}" for rank in {*alive, record.rank}])


class Boards:
    """All that one rank uses, in an order that all ranks share."""

    def __init__(self, launch: Launch, chart: Chart) -> None:
        self._launch, self._chart = launch, chart
        self._desk_hosts = _desk_hosts(launch)
        self.job: Board | None = None
        self._desks: list[Board] = []
        self._own_desk: Store | None = None

    @property
    def live(self) -> list[Board]:
        return [board for board in self._all if board.is_live]

    @property
    def status(self) -> int | None:
        return next((board.status for board in self._all if board.status is not None), None)

    @property
    def is_called(self) -> bool:
        """Whether some rank is about to report."""
        return any(board.reporter for board in self._all)

    @property
    def records(self) -> list[Record]:
        posted = [record for board in self._all for record in list(board.records.values())]
        newest = {record.rank: record for record in sorted(posted, key=lambda record: record.revision)}
        newest[self._launch.rank] = self._chart.record
        return [newest[rank] for rank in sorted(newest)]

    def follow_meeting(self) -> None:
        meeting = arrival.latest_meeting
        if meeting is None or not meeting.name:
            return
        prefix = f"distinit/{meeting.name}/doctor"
        if self.job is None or self.job.prefix != prefix:
            self._chart.note(has_arrived=True, port=meeting.venue.port)
            host = LOOPBACK if self._hosts_job else meeting.venue.host
            self.job = Board(Door(host, meeting.venue.port), prefix, self._chart, is_desk=False)

    def go_to_desks(self) -> None:
        if self._desks:
            return
        launch = self._launch
        # Only what the ranks agree on even if their address and port are wrong.
        job = launch.job or f"{launch.main_port} {os.environ.get('TORCHELASTIC_RUN_ID', '')}"
        sign = f"distinit/doctor/{job}/{launch.world_size}"
        port = port_for_name(sign)
        port += port == launch.main_port
        with suppress(RuntimeError):  # Another rank of this node has opened it.
            timeout = timedelta(seconds=30)
            self._own_desk = TCPStore(LOOPBACK, port, is_master=True, timeout=timeout, wait_for_workers=False)
            self._own_desk.set(sign, "open")
        self._desks = [Board(Door(host, port), sign, self._chart, is_desk=True) for host in self._desk_hosts]
        self._desks[-1].is_reading |= self._own_desk is not None

    def claim_report(self, seconds: float) -> bool:
        """Of the ranks that share a board, only one succeeds."""
        for board in self.live:
            board.is_claiming = True
            board.hurry()
            deadline = time.monotonic() + seconds
            while not board.reporter and board.is_live and time.monotonic() < deadline:
                time.sleep(0.005)
            if board.reporter not in ("", _NAME):
                return False
        for board in self._all:
            board.is_claiming = board.is_reading = True
            board.hurry()
        return True

    def announce(self, status: int, seconds: float) -> None:
        """Pass the status on. A store ends with its process, so its owner stays until it has been read."""
        for board in self._all:
            board.status = status
            board.hurry()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(
            board.have_all_heard if board.is_reading else board.has_told for board in self.live
        ):
            time.sleep(0.01)

    @property
    def _all(self) -> list[Board]:
        return [self.job, *self._desks] if self.job else self._desks

    @property
    def _hosts_job(self) -> bool:
        return self._launch.rank == 0 and not is_hosted_by_agent()


def _desk_hosts(launch: Launch) -> list[str]:
    """The first hosts that the launcher names, the main address, and last this node."""
    if launch.num_nodes == 1:
        return [LOOPBACK]
    hosts: list[str | None] = []
    with suppress(LaunchError):
        environ = {name: value for name, value in os.environ.items() if name != "MASTER_ADDR"}
        unaddressed = detect(environ, inspect_process(environ))
        hosts += [unaddressed.main_address, *islice(HostList(unaddressed.hosts), _DESK_HOSTS)]
    hosts.append(launch.main_address)
    return [*dict.fromkeys(host for host in hosts if host and host != LOOPBACK), LOOPBACK]
