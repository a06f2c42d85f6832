"""What the guard costs: the real coordinator with simulated ranks on loopback, and the hooks of one step.

python -m benchmarks.guard
"""

import resource
import socket
import time
import timeit
from multiprocessing import get_context

from lightning_distinit.monitor import messages
from lightning_distinit.monitor.connection import Connection
from lightning_distinit.monitor.coordinator import Coordinator
from lightning_distinit.monitor.stop_agreement import StopAgreement


class Ranks:
    def __init__(self, address, count):
        self.connections = [Connection(socket.create_connection(address)) for _ in range(count)]
        self.messages = 0

    def send(self, connections, message):
        for connection in connections:
            connection.send(message)
        self.messages += len(connections)

    def expect(self, kind):
        for connection in self.connections:
            (message,) = connection.receive()
            assert isinstance(message, kind), message
        self.messages += len(self.connections)


def simulate(count):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    coordinator = get_context("fork").Process(
        target=lambda: Coordinator(listener, "secret", count).serve(), daemon=True
    )
    coordinator.start()
    began = time.perf_counter()
    ranks = Ranks(listener.getsockname(), count)
    for rank, connection in enumerate(ranks.connections):
        ranks.send([connection], messages.Hello(rank, f"node{rank // 8}", "secret"))
    ranks.expect(messages.Ready)
    joined = time.perf_counter()
    ranks.send(ranks.connections[-1:], messages.StopRequested("received SIGTERM"))
    ranks.expect(messages.ReportPosition)
    ranks.send(ranks.connections, messages.Position((1, 7, 0)))
    ranks.expect(messages.StopAt)
    agreed = time.perf_counter()
    ranks.connections.pop().socket.close()
    ranks.expect(messages.EndJob)
    told = time.perf_counter()
    for connection in ranks.connections:
        connection.socket.close()
    coordinator.join(10)
    times = " | ".join(f"{1000 * s:.1f} ms" for s in (joined - began, agreed - joined, told - agreed))
    print(f"| {count} | {count} | {ranks.messages} | {times} |")


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Ranks | Connections | Messages | All join | Agree on a stop | All hear of a death |")
    for count in (16, 128, 1024):
        simulate(count)
    seconds = min(timeit.repeat(StopAgreement(0, print).pass_boundary, number=100_000, repeat=5)) / 100_000
    print(f"A step's boundary: {seconds * 1e9:.0f} ns")


if __name__ == "__main__":
    main()
