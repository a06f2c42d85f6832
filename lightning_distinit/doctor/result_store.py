"""The stores through which ranks share their records, elect a reporter and learn the exit status.

Ranks normally use the job's own store. Those that can't reach it use fallback stores, on their own node and
on the job's first nodes. Nodes may run different releases, so the keys must not change.
"""

import os
import secrets
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice

from torch.distributed import PrefixStore, Store, TCPStore

from lightning_distinit import session
from lightning_distinit.doctor.recorder import Recorder
from lightning_distinit.doctor.records import Record
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch, detect
from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.ports import port_for_name
from lightning_distinit.launch.process import inspect_process
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous.store import Endpoint, is_hosted_by_agent

_LIVE_SECONDS = 2.0
_MAX_FALLBACK_HOSTS = 3


class ResultStore:
    """A connection to one store. It syncs from its own thread, because any store call can block."""

    def __init__(
        self, endpoint: Endpoint, prefix: str, recorder: Recorder, token: str, *, is_fallback: bool
    ) -> None:
        self.prefix, self._recorder, self._token = prefix, recorder, token
        self.records: dict[int, Record] = {}
        self.reporter = ""
        self.status: int | None = None
        self.has_acknowledged = self.have_all_acknowledged = self.is_lost = False
        self.is_reading = recorder.record.rank == 0
        self.is_claiming = False
        self._answered_at: float | None = None
        self._sent_revision, self._read_offset = -1, 0
        self._wake = threading.Event()
        self._endpoint, self._is_fallback = endpoint, is_fallback
        threading.Thread(target=self._poll, name="distinit-results", daemon=True).start()

    @property
    def is_live(self) -> bool:
        return self._answered_at is not None and time.monotonic() - self._answered_at < _LIVE_SECONDS

    def sync_now(self) -> None:
        self._wake.set()

    def _poll(self) -> None:
        pause = 0.05 + self._recorder.record.world_size / 2000  # A single thread serves all ranks.
        while (found := self._endpoint.store_with(self.prefix if self._is_fallback else None)) is None:
            time.sleep(pause)
        store = PrefixStore(self.prefix, found)
        with suppress(RuntimeError, ValueError, TypeError):  # The store closed or holds invalid data.
            while True:
                self._sync(store)
                self._answered_at = time.monotonic()
                self._wake.wait(pause)
                self._wake.clear()
        self.is_lost, self._answered_at = True, None

    def _sync(self, store: Store) -> None:
        record = self._recorder.record
        if record.revision != self._sent_revision:
            store.set(f"record/{record.rank}", record.to_json())
            store.append("news", f"{record.rank} ")  # type: ignore[attr-defined]
            self._sent_revision = record.revision
        if self.is_reading:
            updates = store.get("news")
            keys = [f"record/{int(rank)}" for rank in set(updates[self._read_offset :].split())]
            for text in store.multi_get(keys) if keys else ():
                other = Record.from_json(text)
                self.records[other.rank] = other
            self._read_offset = len(updates)
        if not self.reporter and (self.is_claiming or store.check(["reporter"])):
            self.reporter = store.compare_set("reporter", "", self._token).decode()
        if self.status is None and self.reporter and store.check(["status"]):
            self.status = int(store.get("status"))
        if self.status is not None:
            if not self.has_acknowledged:
                store.set("status", str(self.status))
                store.set(f"heard/{record.rank}", "yes")
                store.compare_set("reporter", "", self._token)  # The reply confirms both writes.
                self.has_acknowledged = True
            if self.is_reading:
                alive = [rank for rank, other in self.records.items() if other.is_final]
                self.have_all_acknowledged = store.check([f"heard/{rank}" for rank in {*alive, record.rank}])


class ResultStores:
    """All the stores that this rank uses. Every rank tries them in the same order."""

    def __init__(self, launch: Launch, recorder: Recorder) -> None:
        self._launch, self._recorder = launch, recorder
        self._hosts = _fallback_hosts(launch)
        self._token = secrets.token_hex(8)  # Identifies this process, as two may claim the same rank.
        self._connect = partial(ResultStore, recorder=recorder, token=self._token)
        self.job: ResultStore | None = None
        self._fallbacks: list[ResultStore] = []
        self._server: Store | None = None

    @property
    def live(self) -> list[ResultStore]:
        return [store for store in self._all if store.is_live]

    @property
    def status(self) -> int | None:
        return next((store.status for store in self._all if store.status is not None), None)

    @property
    def has_reporter(self) -> bool:
        """Whether some rank has claimed the report."""
        return any(store.reporter for store in self._all)

    @property
    def records(self) -> list[Record]:
        received = [record for store in self._all for record in list(store.records.values())]
        newest = {record.rank: record for record in sorted(received, key=lambda record: record.revision)}
        newest[self._launch.rank] = self._recorder.record
        return [newest[rank] for rank in sorted(newest)]

    def follow_rendezvous(self) -> None:
        rendezvous = session.current().rendezvous
        if rendezvous is None or not rendezvous.name:
            return
        prefix = f"distinit/{rendezvous.name}/doctor"
        if self.job is None or self.job.prefix != prefix:
            self._recorder.update(has_arrived=True, port=rendezvous.handle.port)
            host = LOOPBACK if self._is_job_store_local else rendezvous.handle.host
            self.job = self._connect(Endpoint(host, rendezvous.handle.port), prefix, is_fallback=False)

    def open_fallbacks(self) -> None:
        if self._fallbacks:
            return
        launch = self._launch
        # The key uses only values that all ranks share even when their address or port is wrong.
        job = launch.job or f"{launch.main_port} {os.environ.get('TORCHELASTIC_RUN_ID', '')}"
        key = f"distinit/doctor/{job}/{launch.world_size}"
        port = port_for_name(key)
        port += port == launch.main_port
        with suppress(RuntimeError):  # Another rank on this node already serves it.
            timeout = timedelta(seconds=30)
            self._server = TCPStore(LOOPBACK, port, is_master=True, timeout=timeout, wait_for_workers=False)
            self._server.set(key, "open")
        self._fallbacks = [self._connect(Endpoint(host, port), key, is_fallback=True) for host in self._hosts]
        self._fallbacks[-1].is_reading |= self._server is not None

    def claim_report(self, seconds: float) -> bool:
        """Try to become the reporter. Of the ranks that share a store, only one succeeds."""
        for store in self.live:
            store.is_claiming = True
            store.sync_now()
            deadline = time.monotonic() + seconds
            while not store.reporter and store.is_live and time.monotonic() < deadline:
                time.sleep(0.005)
            if store.reporter not in ("", self._token):
                return False
        for store in self._all:
            store.is_claiming = store.is_reading = True
            store.sync_now()
        return True

    def publish_status(self, status: int, seconds: float) -> None:
        """Publish the exit status, and wait for ranks to read it, as a store ends with its process."""
        for store in self._all:
            store.status = status
            store.sync_now()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(
            store.have_all_acknowledged if store.is_reading else store.has_acknowledged for store in self.live
        ):
            time.sleep(0.01)

    @property
    def _all(self) -> list[ResultStore]:
        return [self.job, *self._fallbacks] if self.job else self._fallbacks

    @property
    def _is_job_store_local(self) -> bool:
        return self._launch.rank == 0 and not is_hosted_by_agent()


def _fallback_hosts(launch: Launch) -> list[str]:
    """The launcher's first hosts, then the main address, then this node."""
    if launch.num_nodes == 1:
        return [LOOPBACK]
    hosts: list[str | None] = []
    with suppress(LaunchError):
        environ = {name: value for name, value in os.environ.items() if name != "MASTER_ADDR"}
        from_launcher = detect(environ, inspect_process(environ))
        hosts += [from_launcher.main_address, *islice(HostList(from_launcher.hosts), _MAX_FALLBACK_HOSTS)]
    hosts.append(launch.main_address)
    return [*dict.fromkeys(host for host in hosts if host and host != LOOPBACK), LOOPBACK]
