"""Opens rank 0's store, and finds it from the other ranks."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, islice

import torch.distributed
from torch.distributed import Store, TCPStore

from lightning_distinit.errors import LaunchError, shorten
from lightning_distinit.launch import Launch
from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.ports import with_spares
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous.polling import poll

_CONNECT_TIMEOUT = timedelta(seconds=30)
_LOOK_ELSEWHERE_AFTER = 3.0
_MOST_HOSTS = 65_536


@dataclass(frozen=True)
class StoreHandle:
    """A store, and the address at which this rank reached it."""

    store: Store
    host: str
    port: int


def is_hosted_by_agent() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def open_store(launch: Launch) -> StoreHandle:
    """Start the store on rank 0. ``init_process_group`` in the same process may share its port."""
    host = launch.main_address or socket.gethostname()
    if launch.world_size == 1 and hasattr(torch.distributed, "HashStore"):  # Then no port can be in the way.
        return StoreHandle(torch.distributed.HashStore(), host, _ports(launch)[0])
    for port in _ports(launch):
        try:
            store = TCPStore(
                LOOPBACK,
                port,
                is_master=True,
                timeout=_CONNECT_TIMEOUT,
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=os.environ.get("USE_LIBUV") != "0",
            )
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
        else:
            return StoreHandle(store, host, port)
    raise LaunchError(
        f"Rank 0 can't listen on port {launch.main_port} of {socket.gethostname()}. Another job may be using"
        f" it, or two processes are both rank 0. Set MASTER_PORT to a free port. ({failure})"
    )


def find_store(launch: Launch, key: str | None, timeout: float) -> StoreHandle:
    """Wait for a store that holds the rendezvous ``key``, which tells ours from another job's.

    Slurm's variables don't always name rank 0's host, and rank 0 may have had to take a spare port. So when
    the expected address stays silent, the job's other hosts and ports are tried too, a few at a time.
    """
    expected = [Endpoint(launch.main_address, _ports(launch)[0])] if launch.main_address else []
    others = _in_rotation(launch)
    trying: set[Endpoint] = set()
    for waited in poll(timeout, lambda: _describe(launch), announce=not launch.local_rank):
        trying = {endpoint for endpoint in trying if endpoint.is_connecting_or_connected}
        trying.update(expected)
        if not expected or waited > _LOOK_ELSEWHERE_AFTER:
            trying.update(islice(others, 2 if expected else 16))
        for endpoint in trying:
            if (store := endpoint.store_with(key)) is not None:
                return StoreHandle(store, endpoint.host, endpoint.port)
    raise AssertionError("poll() ends by raising")


class Endpoint:
    """One address where the store may be. It connects from a thread, as another program may never answer."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        self._store: Store | None = None
        self._thread: threading.Thread | None = None
        self._quiet_until = 0.0

    @property
    def is_connecting_or_connected(self) -> bool:
        return (self._thread is not None and self._thread.is_alive()) or self._store is not None

    def store_with(self, key: str | None) -> Store | None:
        """The store, once it is connected and holds ``key``. Until then, each call tries to connect."""
        if self._store is not None:
            try:
                return self._store if key is None or self._store.check([key]) else None
            except RuntimeError:  # An earlier program's store, which has now closed.
                self._store = None
        if not self.is_connecting_or_connected and time.monotonic() >= self._quiet_until:
            self._thread = threading.Thread(target=self._connect, name="distinit-connect", daemon=True)
            self._thread.start()
        return None

    def _connect(self) -> None:
        try:
            # TCPStore itself would retry a closed port, slowly and noisily.
            socket.create_connection((self.host, self.port), _CONNECT_TIMEOUT.total_seconds()).close()
            self._store = TCPStore(self.host, self.port, is_master=False, timeout=_CONNECT_TIMEOUT)
        except ConnectionRefusedError:
            pass
        except (OSError, RuntimeError, UnicodeError):
            self._quiet_until = time.monotonic() + 2  # Spare the name server, or whoever that was.


def _ports(launch: Launch) -> tuple[int, ...]:
    assert launch.main_port is not None
    return with_spares(launch.main_port) if launch.port_is_ours and launch.job else (launch.main_port,)


def _in_rotation(launch: Launch) -> Iterator[Endpoint]:
    """Every address but the expected one, the likeliest first, over and over."""
    first, *spares = _ports(launch)
    known = [launch.main_address] if launch.main_address else []
    local = [LOOPBACK] if launch.hosts and launch.num_nodes == 1 else []
    hosts = [host for host in chain(local, islice(HostList(launch.hosts), _MOST_HOSTS)) if host not in known]
    endpoints = [Endpoint(host, port) for host in known for port in spares]
    endpoints += [Endpoint(host, port) for port in (first, *spares) for host in hosts]
    while endpoints:
        yield from endpoints


def _describe(launch: Launch) -> str:
    where = f"{launch.main_address or shorten(launch.hosts)}:{launch.main_port}"
    advice = "Check that it is running and that this host can reach that port."
    if "MASTER_ADDR" in dict(launch.variables):
        advice += " The address is from MASTER_ADDR, which must name rank 0's host."
    return f"rank 0 at {where}. {advice}"
