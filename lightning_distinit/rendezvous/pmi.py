"""Learns rank 0's host from Hydra or Flux, over the PMI-1 socket that it hands to each rank."""

import os
import select
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path

from lightning_distinit.helper_process import start_helper
from lightning_distinit.launch.process import read_ancestors
from lightning_distinit.rendezvous.polling import poll

_KEY = "distinit-hosts"


def ask(rank: int, timeout: float, *, is_hydra: bool) -> tuple[list[str], str]:
    """Names for rank 0's host, and the job's name. Every rank must call this.

    The socket stays open, so that the user's own ``MPI_Init`` still works.
    """
    text = os.environ.get("PMI_FD", "")
    if not text.isdecimal() or not stat.S_ISSOCK(os.fstat(int(text)).st_mode):
        raise OSError(f"PMI_FD={text!r} is not an open socket")
    if is_hydra:
        _start_keeper(int(text))

    def call(command: str) -> dict[str, str]:
        return _call(int(text), command, timeout)

    job = call("cmd=get_my_kvsname")["kvsname"]
    if rank == 0:
        call(f"cmd=put kvsname={job} key={_KEY} value={os.getpid()},{','.join(_own_names())}")
    call("cmd=barrier_in")
    pid, *names = call(f"cmd=get kvsname={job} key={_KEY}")["value"].split(",")
    return names, f"{job} {pid}"  # Two instances of Flux can give their jobs the same name.


def _start_keeper(fd: int) -> None:
    script = Path(__file__).with_name("pmi_keeper.py")
    command = [sys.executable, "-I", "-S", str(script), str(fd), str(_launched_pid(fd))]
    if start_helper(command, [fd]):
        raise OSError("the process that holds the PMI socket did not start")


def _launched_pid(fd: int) -> int:
    """This process, or the wrapper around it that Hydra's proxy started."""
    was_blocking = os.get_blocking(fd)
    with suppress(OSError, AttributeError, ValueError), socket.socket(fileno=os.dup(fd)) as line:
        os.set_blocking(fd, was_blocking)  # The user's default timeout would have changed that.
        proxy = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # Its first field.
        chain = [os.getpid(), *(ancestor.pid for ancestor in read_ancestors())]
        return chain[chain.index(proxy, 1) - 1]
    return os.getpid()


def _call(fd: int, command: str, timeout: float) -> dict[str, str]:
    os.write(fd, f"{command}\n".encode())
    readable = select.poll()
    readable.register(fd, select.POLLIN)
    line = b""
    for _ in poll(timeout, lambda: "every rank to start its Trainer."):
        while readable.poll(0) and not line.endswith(b"\n"):
            if not (byte := os.read(fd, 1)):
                raise OSError("the launcher closed the PMI socket")
            line += byte
        if line.endswith(b"\n"):
            break
    fields = dict(word.split("=", 1) for word in line.decode(errors="replace").split() if "=" in word)
    if fields.get("rc", "0") != "0":
        raise OSError(f"the launcher answered {line!r}")
    return fields


def _own_names() -> list[str]:
    """This host's name, then others for peers that can't resolve it."""
    names = [socket.gethostname(), os.environ.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME", "")]
    with suppress(OSError):
        names += [
            address for address in socket.gethostbyname_ex(names[0])[2] if not address.startswith("127.")
        ]
    return list(dict.fromkeys(filter(None, names)))[:8]
