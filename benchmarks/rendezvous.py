"""How long the rendezvous takes: the real store, rank assignment and exchanges, with light ranks on loopback.

python -m benchmarks.rendezvous [RANKS ...]

Rank 0 has a process to itself, with the store. The other ranks are threads, and report themselves as eight
GPU ranks to a host. They start no monitors, which ``benchmarks.guard`` times, and make no process group.

It runs in a network namespace of its own, which needs root or user namespaces. torch asks a name server about
each connection, even on loopback, and one that drops such a burst would be all that the benchmark measures.
"""

import argparse
import fcntl
import os
import resource
import socket
import struct
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from multiprocessing import get_context

from lightning_distinit import report
from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous.address import free_port
from lightning_distinit.rendezvous.assignment import RankAssignment, RankInfo, assign_ranks
from lightning_distinit.rendezvous.exchange import Rendezvous

PER_NODE = 8
THREADS_PER_PROCESS = 128
SECONDS_TO_FORK = 2.0
TIMEOUT = 120.0
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
#: What every rank must end with, in each case.
CASES = {"healthy": "", "a rank has no GPU": "differ in their backend", "a rank is missing": "Gave up after"}


class CountedStore:
    def __init__(self, store):
        self._store, self.requests = store, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self._store, name)


@dataclass
class Outcome:
    joined_at: float = 0.0
    ended_at: float = 0.0
    requests: int = 0
    error: str = ""


def join(rendezvous, launch, backend):
    host = f"node{launch.node_rank:04}"
    gpus = [(f"GPU-{host}-{index}", f"0000:{index:02x}:00.0") for index in range(PER_NODE)]
    info = RankInfo(host, host, launch.local_rank, launch.node_rank, backend=backend, gpus=gpus, cpus="0-255")

    def decide(sent):
        return [vars(one) for one in assign_ranks([RankInfo(**fields) for fields in sent], launch)]

    assignment = RankAssignment(**rendezvous.exchange(asdict(info), decide))
    assert (assignment.node_rank, assignment.gpu) == (launch.node_rank, launch.local_rank), assignment
    return report.RankReport(host, f"cuda:{assignment.gpu}", "0-31", 32)


def finish_start(rendezvous, launch, placed):
    """The rounds that follow the join: three for the monitors, one for the table and one for the group."""

    def announce(sent):
        reports = [report.RankReport(**fields) for fields in sent]
        report.table(launch, "nccl", reports)
        report.merged_notices(reports)
        return [None] * len(sent)

    for message in ([True, False], {"host": placed.host, "port": 40000, "secret": "0" * 32}, None):
        rendezvous.exchange(message, lambda sent: [sent[0]] * len(sent))
    rendezvous.exchange(asdict(placed), announce)
    rendezvous.exchange(None, list)


def run_rank(rank, size, port, case, timeout, start_at):
    node, local = divmod(rank, PER_NODE)
    launch = Launch("slurm", rank, size, local, node_rank=node, main_address=LOOPBACK, main_port=port)
    outcome, store = Outcome(), CountedStore(None)
    time.sleep(max(0.0, start_at - time.monotonic()))
    try:
        rendezvous = Rendezvous(launch, timeout, is_first=True)
        store = CountedStore(rendezvous.handle.store)
        rendezvous.handle = replace(rendezvous.handle, store=store)
        placed = join(rendezvous, launch, "gloo" if case == "a rank has no GPU" and rank == 1 else "nccl")
        outcome.joined_at = time.monotonic()
        finish_start(rendezvous, launch, placed)
    except LaunchError as error:
        outcome.error = str(error)
    outcome.ended_at, outcome.requests = time.monotonic(), store.requests
    return outcome


def run_ranks(ranks, *job):
    """Their outcomes, and the CPU time of this process."""
    began = time.process_time()
    with ThreadPoolExecutor(len(ranks)) as threads:
        outcomes = list(threads.map(lambda rank: run_rank(rank, *job), ranks))
    return outcomes, time.process_time() - began


def simulate(size, case, short_timeout):
    others, timeout = range(1, size), TIMEOUT
    if case == "a rank is missing":
        others, timeout = others[:-1], short_timeout
    shares = [
        [0],
        *(others[at : at + THREADS_PER_PROCESS] for at in range(0, len(others), THREADS_PER_PROCESS)),
    ]
    job = (size, free_port(), case, timeout, start_at := time.monotonic() + SECONDS_TO_FORK)
    with ProcessPoolExecutor(len(shares), get_context("fork")) as processes:
        results = [future.result() for future in [processes.submit(run_ranks, one, *job) for one in shares]]
    outcomes = [outcome for share, _ in results for outcome in share]
    wrong = Counter(
        one.error for one in outcomes if CASES[case] not in one.error or bool(one.error) != bool(CASES[case])
    )
    joined = max(outcome.joined_at for outcome in outcomes)
    cells = [
        f"{size:,}",
        case,
        f"{joined - start_at:.2f} s" if joined else "",
        f"{max(outcome.ended_at for outcome in outcomes) - start_at:.2f} s",
        f"{results[0][1]:.2f} s",
        f"{sum(outcome.requests for outcome in outcomes) / len(outcomes):,.0f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    for error, count in wrong.items():
        print(f"{count} ranks ended wrongly, with {error or 'no error'}")
    return not wrong


def isolate():
    if "BENCHMARK_IS_ISOLATED" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(
            "unshare", command, os.environ | {"BENCHMARK_IS_ISOLATED": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        )
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ranks", nargs="*", type=int, default=[16, 128, 1024])
    parser.add_argument("--timeout", type=float, default=15, help="of the job in which a rank is missing")
    options = parser.parse_args()
    if min(sizes := options.ranks) < 3:
        parser.error("Give at least 3 ranks.")
    isolate()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Ranks | Case | All have joined | All are done | CPU time of rank 0 | Store requests per rank |")
    runs = [*((size, "healthy") for size in sizes), *((max(sizes), case) for case in list(CASES)[1:])]
    raise SystemExit(sum(not simulate(*run, options.timeout) for run in runs))


if __name__ == "__main__":
    main()
