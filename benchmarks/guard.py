"""What the guard costs: the real coordinator with simulated ranks on loopback, and the hooks of one step.

python -m benchmarks.guard
"""

import resource
import socket
import time
import timeit
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from statistics import mean, median

import psutil

from lightning_distinit.monitor import messages as m
from lightning_distinit.monitor import snapshot
from lightning_distinit.monitor.connection import Connection
from lightning_distinit.monitor.coordinator import Coordinator
from lightning_distinit.monitor.state import heartbeat_lag
from lightning_distinit.monitor.step_counter import map_step, new_step_file
from lightning_distinit.monitor.stop_agreement import StopAgreement
from lightning_distinit.monitor.wire import encode

STACK = (
    '  File "/env/lib/python3.11/site-packages/lightning/pytorch/loops/fit_loop.py", line 1, in run\n' * 45
)


class Ranks:
    """They stand for the rank monitors, and share the machine with the coordinator."""

    def __init__(self, address, count, coordinator):
        self.connections = [Connection(socket.create_connection(address)) for _ in range(count)]
        self.coordinator = psutil.Process(coordinator.pid)
        for rank, connection in enumerate(self.connections):
            connection.send(m.Hello(rank, f"node{rank // 8}", "secret"))
        self.expect(m.Ready)

    def send(self, message, ranks=slice(None)):
        line = encode(message)
        for connection in self.connections[ranks]:
            connection.send_line(line)

    def expect(self, kind, ranks=slice(None)):
        """Returns the last rank's message of that kind."""
        for connection in self.connections[ranks]:
            while not (found := [one for one in connection.receive() if isinstance(one, kind)]):
                pass
        return found[0]


@contextmanager
def job(count):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    coordinator = get_context("fork").Process(target=lambda: Coordinator(listener, "secret", count).serve())
    coordinator.start()
    try:
        ranks = Ranks(listener.getsockname(), count, coordinator)
        yield ranks
        for connection in ranks.connections:
            connection.socket.close()
    finally:
        listener.close()
        coordinator.kill()
        coordinator.join()


def share_of_a_core(ranks, seconds=20):
    """With a stall_timeout, so that there are heartbeats, and with the step times of 10 ms steps."""
    count, began, cpu = len(ranks.connections), time.monotonic(), sum(ranks.coordinator.cpu_times()[:2])
    interval = heartbeat_lag(count) or 0.25
    beats = rounds = 0
    while (elapsed := time.monotonic() - began) < seconds:
        for beat in range(beats, beats := int(count * elapsed / interval)):
            ranks.connections[beat % count].send(m.Heartbeat(beat, beat))
        for sent in range(rounds, rounds := int(count * elapsed / 9.9)):
            times = m.StepTimes(1, sent // count, 10.0, (500 + sent % 97,) * 8, (8000,) * 8, (1500,) * 8)
            ranks.connections[sent % count].send(times)
        time.sleep(0.002)
    return (sum(ranks.coordinator.cpu_times()[:2]) - cpu) / seconds


def stop(ranks):
    """Until the coordinator has also dealt with every rank's word that it has stopped."""
    ranks.send(m.StopRequested("received SIGTERM"), slice(1))
    ranks.expect(m.ReportPosition)
    ranks.send(m.Position((1, 7, 0)))
    ranks.expect(m.StopAt)
    ranks.send(m.StopReached())
    ranks.send(m.Exiting(), slice(-1, None))
    ranks.expect(m.Exiting, slice(1))


def raise_together(ranks):
    ranks.send(m.Raised("ValueError: bug", STACK, 7))
    assert ranks.expect(m.RaiseVerdict).together


def deadlock(ranks):
    site = snapshot.Site("train.py:140 in main: trainer.fit(model)", "gradients")
    earlier = [snapshot.Collective(number, "all_reduce", "nccl", 10**6, site=site) for number in range(1, 11)]
    usual = m.Snapshot(0, snapshot.WAITING, "all_reduce", site, STACK)
    ranks.send(m.Waiting(True, 11))
    number = ranks.expect(m.Inspect).number
    for operation, some in (("barrier", slice(1)), ("all_reduce", slice(1, None))):
        last = replace(earlier[0], number=11, operation=operation, is_awaited=True)
        ranks.send(replace(usual, inspection=number, collectives=(*earlier, last)), some)
    assert "different collectives" in ranks.expect(m.Notice, slice(1)).text


def death(ranks):
    ranks.connections.pop().socket.close()
    ranks.expect(m.EndJob)


def simulate(count):
    cells = []
    for event in (share_of_a_core, deadlock, stop, raise_together, death):
        with job(count) as ranks:
            ranks.send(m.RunStarted(1, stall_timeout=600))
            time.sleep(1)
            began = time.perf_counter()
            share = event(ranks)
            cells.append(
                f"{1000 * (time.perf_counter() - began):,.0f} ms" if share is None else f"{share:.1%}"
            )
    print(f"| {count:,} |", " | ".join(cells), "|", flush=True)


def cost_of_timing():
    """Microseconds in an average step. Timed and untimed blocks alternate, so noise affects both alike."""
    import torch

    from lightning_distinit.monitor.step_timer import StepTimer

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with ExitStack() as undo:
        timer = StepTimer(undo, map_step(undo.enter_context(new_step_file()).fileno()), encode)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer, began, blocks = torch.optim.SGD(model.parameters(), 0), time.perf_counter(), []
        for batch in torch.utils.data.DataLoader(torch.ones(40_000, 1)):
            was_timed = timer._window is not None
            model(batch).sum().backward()
            optimizer.step()
            if not blocks or blocks[-1][0] != was_timed:
                blocks.append((was_timed, []))
            blocks[-1][1].append(-began + (began := time.perf_counter()))
        (_, gap), (_, window) = sorted(blocks[-3:-1])
        timed, untimed = (
            median(mean(times) for kind, times in blocks[-200:] if kind is one) for one in (True, False)
        )
        timer.end_run()
        in_every_step = (
            min(timeit.repeat(partial(timer._on_optimizer_step, optimizer), number=10_000)) / 10_000
        )
    torch.distributed.destroy_process_group()
    return 1e6 * (in_every_step + (timed - untimed) * len(window) / (len(window) + len(gap)))


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Ranks | Share of a core | Report a deadlock | Stop | All raise | All hear of a death |")
    for count in (16, 1024, 10_240):
        simulate(count)
    seconds = min(timeit.repeat(StopAgreement(0, print).pass_boundary, number=100_000, repeat=5)) / 100_000
    print(f"A step's boundary: {seconds * 1e6:.2f} µs. Timing steps: {cost_of_timing():.1f} µs a step.")


if __name__ == "__main__":
    main()
