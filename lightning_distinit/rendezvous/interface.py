"""Chooses gloo's network interface on a host whose own name doesn't lead to one.

gloo listens at the address of the host's name, and tells the other ranks to connect there. Debian maps that
name to 127.0.1.1, which on any other host means that host itself.
"""

import ctypes
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

_VARIABLE = "GLOO_SOCKET_IFNAME"
# Where the address is in a sockaddr_in and in a sockaddr_in6: its offset and its size.
_ADDRESS_FIELDS = {int(socket.AF_INET): (4, 4), int(socket.AF_INET6): (8, 16)}


class _InterfaceAddress(ctypes.Structure):
    """The start of C's ``struct ifaddrs``."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def gloo_variables(main_ip: str) -> dict[str, str]:
    """Name the interface that leads to ``main_ip``, only if gloo would otherwise listen on loopback."""
    if not main_ip or sys.platform != "linux" or os.environ.get(_VARIABLE) or not _would_use_loopback():
        return {}
    with suppress(OSError):
        own = _source_address(main_ip)
        for name, address in _interface_addresses():
            if address == own:
                return {_VARIABLE: name}
    return {}


def _would_use_loopback() -> bool:
    """gloo takes the first address of the host's name that it can bind, and otherwise loopback."""
    with suppress(OSError, UnicodeError):
        for family, *_, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                return ipaddress.ip_address(address[0]).is_loopback
    return True


def _source_address(target: str) -> bytes:
    """Connecting a UDP socket sends nothing. It only has the kernel choose a route."""
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return ipaddress.ip_address(probe.getsockname()[0]).packed


def _interface_addresses() -> Iterator[tuple[str, bytes]]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return
    try:
        pointer = first.value
        while pointer:
            entry = _InterfaceAddress.from_address(pointer)
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
            if family in _ADDRESS_FIELDS:
                offset, size = _ADDRESS_FIELDS[family]
                yield os.fsdecode(entry.name), ctypes.string_at(entry.address + offset, size)
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)
