"""Seconds from a fault until the job's last process has gone, for stock Lightning and for us.

    python -m benchmarks.endings [--gpu] [--limit SECONDS] [--repeats N]

Two ranks, started as srun would start them. With --gpu they are NCCL ranks on one GPU.
"""

import argparse
import signal
import statistics
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

from tests.ending.job import Job
from tests.support.actions import (
    boom,
    carry_on,
    hold_gil,
    idle,
    kill,
    linger,
    mark,
    segfault,
    sleep,
    sys_exit,
    wait_for,
)
from tests.support.processes import TAG, clean_environment
from tests.support.zygote import Zygote

SIGTERM, SIGINT = partial(kill, signal.SIGTERM), partial(kill, signal.SIGINT)
# What rank 1 and rank 0 do in their third step, and more of the plan.
ENDINGS = {
    "exception, peer in a collective": (boom, carry_on, {}),
    "exception, peer asleep": (boom, idle, {}),
    "exception, peer holds the GIL": (boom, hold_gil, {}),
    "exception with OnExceptionCheckpoint": (boom, carry_on, {"callback": "OnExceptionCheckpoint"}),
    "exception with a thread alive": ([linger, boom], carry_on, {}),
    "sys.exit(3), peer asleep": (partial(sys_exit, 3), idle, {}),
    "SIGKILL, peer in a collective": (kill, carry_on, {}),
    "segfault, peer asleep": (segfault, idle, {}),
    "SIGTERM to one rank": (SIGTERM, carry_on, {}),
    "SIGTERM to both": (SIGTERM, SIGTERM, {}),
    "Ctrl-C to both": (SIGINT, SIGINT, {}),
}


def measure(zygote, ending, is_stock, options):
    fault, peer, more = ending
    once_the_peer_waits = [partial(wait_for, "step2.0"), partial(sleep, 0.2)]
    at = {"step2": {"1": [once_the_peer_waits, partial(mark, "fault"), fault], "0": peer}}
    if peer in (SIGTERM, SIGINT):
        at["step2"]["0"] = [partial(wait_for, "fault"), peer]
    plan = {"at": at, **more, "trainer": {"max_epochs": 10_000} | ({} if options.gpu else {"devices": 2})}
    with tempfile.TemporaryDirectory() as folder:
        job = Job(
            zygote,
            Path(folder),
            launcher="nccl" if options.gpu else "srun",
            **plan,
            stock="ddp" if is_stock else None,
        )
        try:
            job.wait_for("fault")
            began = time.monotonic()
            while job.processes():
                if time.monotonic() - began > options.limit:
                    return options.limit, None
                time.sleep(0.05)
            return time.monotonic() - began, job.finish()
        finally:
            job.signal(signal.SIGKILL)


def describe(runs, limit):
    seconds, statuses = statistics.median_low(seconds for seconds, _ in runs), runs[0][1]
    return f"over {limit:g} s" if seconds >= limit else f"{seconds:.1f} s, status {statuses}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--limit", type=float, default=20, help="when to give up on a job")
    parser.add_argument("--repeats", type=int, default=3, help="of a job that ends; the median is shown")
    parser.add_argument("--only", default="", help="a part of the endings' names")
    options = parser.parse_args()
    tag = {TAG: uuid.uuid4().hex}
    zygote = Zygote(clean_environment(**tag))
    zygote.tag = tag
    for name in (name for name in ENDINGS if options.only in name):
        cells = []
        for is_stock in (True, False):
            runs = [measure(zygote, ENDINGS[name], is_stock, options)]
            while len(runs) < options.repeats and runs[0][1] is not None:
                runs.append(measure(zygote, ENDINGS[name], is_stock, options))
            cells.append(describe(runs, options.limit))
        print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)
    zygote.close()


if __name__ == "__main__":
    main()
