"""Messages arrive whole and of the right types, or not at all."""

import json
import socket
import threading
from dataclasses import fields
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distinit.monitor.connection import Connection
from lightning_distinit.monitor.messages import Exited, Message, Raised
from lightning_distinit.monitor.wire import decode, encode

VALUES = {int: st.integers(), float: st.floats(allow_nan=False), str: st.text(), bool: st.booleans()}


def instances(kind):
    if get_args(kind):
        return st.lists(instances(get_args(kind)[0]), max_size=3).map(tuple)
    return VALUES[kind] if kind in VALUES else st.builds(kind, *(instances(f.type) for f in fields(kind)))


@given(st.one_of(*map(instances, Message.__subclasses__())))
def test_every_message_survives_the_wire_as_one_line(message):
    assert encode(message).count(b"\n") == 1
    assert decode(encode(message)) == message


@pytest.mark.parametrize(
    "value",
    [
        [],
        "Exited",
        {"status": 0},
        {"type": "Exited"},
        {"type": "Exited", "status": "0"},
        {"type": "Exited", "status": True},
        {"type": "Exited", "status": None},
        {"type": "Message"},
        {"type": ["Exited"], "status": 0},
        {"type": "Position", "point": [1, "2", 3], "batches": 0},
        {"type": "Position", "point": "123", "batches": 0},
        {"type": "Position", "point": {}, "batches": 0},
        {"type": "Position", "point": [], "batches": [0]},
        {"type": "Verdict", "end": {"rank": 0}, "is_inspected": True, "blames_odd_rank": True},
    ],
    ids=str,
)
def test_anything_else_is_dropped(value):
    assert decode(json.dumps(value).encode()) is None


@given(st.binary())
def test_bytes_never_raise(line):
    assert decode(line) is None


def test_a_full_socket_cuts_no_message_of_several_threads():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        theirs.settimeout(20)
        sender, receiver = Connection(ours), Connection(theirs)
        sent = [[Raised(name, "x" * 30_000, number) for number in range(20)] for name in "ab"]
        threads = [threading.Thread(target=lambda some=some: list(map(sender.send, some))) for some in sent]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not sender.send(Exited(0))
        received = []
        while Exited(0) not in received:
            sender.flush()
            received += receiver.receive()
    assert [[message for message in received[:-1] if message.text == name] for name in "ab"] == sent
