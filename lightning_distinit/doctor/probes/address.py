"""Checks how the main address resolves here and whether its port is free, without connecting to it."""

import errno
import socket
from typing import Any


def resolve(address: str) -> dict[str, Any]:
    """Look the address up. This blocks for as long as the name server takes."""
    try:
        answers = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return {"resolved": []}
    return {
        "resolved": sorted({str(answer[4][0]) for answer in answers}),
        "is_own_address": any(_bind(answer[0], answer[4]) is None for answer in answers),
    }


def is_port_taken(port: int) -> bool:
    families = (socket.AF_INET, socket.AF_INET6)
    return any(_bind(family, ("", port)) == errno.EADDRINUSE for family in families)


def _bind(family: int, where: Any) -> int | None:
    """Try to bind a socket, and return the errno if that fails."""
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except OSError as error:
        return error.errno
    return None
