"""Opens rank 0's store, and finds it from the other ranks."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, islice

import torch.distributed
from torch.distributed import Store, TCPStore

from lightning_distinit.errors import LaunchError, shorten
from lightning_distinit.launch import Launch
from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.ports import port_for_name, with_spares
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous.polling import poll

_CONNECT_TIMEOUT = timedelta(seconds=30)
_LOOK_ELSEWHERE_AFTER = 3.0
_WARN_OF_TAKEN_PORT_AFTER = 5.0
#: For each rank. While a large job connects, rank 0's own store is slow to answer, like a stranger.
_SECONDS_TO_ACCEPT = 0.02
_SECONDS_TO_TELL = 10.0
_MOST_HOSTS = 65_536
_log = logging.getLogger("lightning_distinit")


@dataclass(frozen=True)
class StoreHandle:
    """A store, and the address at which this rank reached it."""

    store: Store
    host: str
    port: int
    remote_ip: str = ""
    """The IP address that ``host`` led to, if that is on another host."""


def is_hosted_by_agent() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def open_store(launch: Launch) -> StoreHandle:
    """Start the store on rank 0. ``init_process_group`` in the same process may share its port."""
    host = launch.main_address or socket.gethostname()
    if launch.world_size == 1 and hasattr(torch.distributed, "HashStore"):  # Then no port can be in the way.
        return StoreHandle(torch.distributed.HashStore(), host, _ports(launch)[0])
    for port in _ports(launch):
        try:
            return StoreHandle(_listen(port), host, port)
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
    source = f" The port is {launch.port_source}." if launch.port_source else ""
    problem = (
        f"Rank 0 can't listen on port {launch.main_port} of {socket.gethostname()}.{source} Another job may"
        f" be using it, or two processes are both rank 0. Set MASTER_PORT to a free port. ({failure})"
    )
    _tell_other_ranks(launch, problem)
    raise LaunchError(problem)


def find_store(launch: Launch, key: str | None, timeout: float, *, is_port_free: bool) -> StoreHandle:
    """Wait for a store that holds the rendezvous ``key``, which tells ours from another job's.

    Slurm's variables don't always name rank 0's host, and rank 0 may have had to take a spare port. So when
    the expected address stays silent, the job's other hosts and ports are tried too, a few at a time.

    ``is_port_free`` says that nothing should be listening on the port before rank 0 has joined.
    """
    expected = [Endpoint(launch.main_address, _ports(launch)[0])] if launch.main_address else []
    others = _in_rotation(launch)
    trying: set[Endpoint] = set()
    # One rank of each node speaks for it. On rank 0's node, that has to be the next one.
    speaks = not launch.local_rank or launch.rank == 1
    may_warn = speaks and is_port_free and bool(expected)
    warn_after = _WARN_OF_TAKEN_PORT_AFTER + launch.world_size * _SECONDS_TO_ACCEPT
    error_store = Endpoint(expected[0].host, _error_port(launch)) if expected and launch.job else None
    pollers = 1 if launch.hosts else launch.world_size  # A search must get through its hosts.
    for waited in poll(timeout, lambda: _describe(launch), announce=speaks, pollers=pollers):
        trying = {endpoint for endpoint in trying if endpoint.is_connecting_or_connected}
        trying.update(expected)
        if not expected or waited > _LOOK_ELSEWHERE_AFTER:
            trying.update(islice(others, 2 if expected else 16))
        for endpoint in trying:
            if (store := endpoint.store_with(key)) is not None:
                return StoreHandle(store, endpoint.host, endpoint.port, endpoint.remote_ip)
        if error_store and waited > _LOOK_ELSEWHERE_AFTER:
            _raise_rank_0s_error(error_store, launch)
        if may_warn and expected[0].seconds_open > warn_after:
            may_warn = False
            _log.warning(
                "lightning-distinit: Something listens at %s:%d, but rank 0 has not joined there. If another"
                " program has that port, rank 0 may have exited: read its output, and set MASTER_PORT to a"
                " free port. Rank %d goes on waiting, for up to %g s.",
                *(expected[0].host, expected[0].port, launch.rank, timeout),
            )
    raise AssertionError("poll() ends by raising")


class Endpoint:
    """One address where the store may be. It connects from a thread, as another program may never answer."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        self._store: Store | None = None
        self._thread: threading.Thread | None = None
        self._quiet_until = 0.0
        self._open_since: float | None = None
        self.remote_ip = ""

    @property
    def seconds_open(self) -> float:
        """For how long some program has been accepting our connections here."""
        since = self._open_since
        return 0.0 if since is None else time.monotonic() - since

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
            with socket.create_connection((self.host, self.port), _CONNECT_TIMEOUT.total_seconds()) as probe:
                own, peer = probe.getsockname()[0], probe.getpeername()[0]
            self.remote_ip = "" if own == peer or ipaddress.ip_address(peer).is_loopback else peer
            self._open_since = self._open_since or time.monotonic()
            self._store = TCPStore(self.host, self.port, is_master=False, timeout=_CONNECT_TIMEOUT)
        except ConnectionRefusedError:
            self._open_since = None
        except (OSError, RuntimeError, UnicodeError):
            self._quiet_until = time.monotonic() + 2  # Spare the name server, or whoever that was.


def _listen(port: int) -> Store:
    return TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
        use_libuv=os.environ.get("USE_LIBUV") != "0",
    )


def _tell_other_ranks(launch: Launch, problem: str) -> None:
    """Serve rank 0's error on another port for a while, so that the other ranks stop waiting for it.

    This needs the job's id. Without one, the ranks of another job could take the error for their own.
    """
    if not launch.job:
        return
    with suppress(RuntimeError, LaunchError):
        store = _listen(_error_port(launch))
        store.set(_error_key(launch), problem)
        for _ in poll(_SECONDS_TO_TELL, str):
            if store.add(f"{_error_key(launch)}/heard", 0) >= launch.world_size - 1:
                return


def _raise_rank_0s_error(endpoint: Endpoint, launch: Launch) -> None:
    if (store := endpoint.store_with(_error_key(launch))) is None:
        return
    problem = ""
    with suppress(RuntimeError):  # Rank 0 may leave at any time.
        problem = store.get(_error_key(launch)).decode(errors="replace")
        store.add(f"{_error_key(launch)}/heard", 1)
    if problem:
        raise LaunchError(problem)


def _error_port(launch: Launch) -> int:
    return port_for_name(_error_key(launch))


def _error_key(launch: Launch) -> str:
    """One job id can cover several launches, as in a sweep, but then their ports differ."""
    return f"distinit/{launch.job}/{launch.main_port}/no port"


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
