"""The doctor as a rank's script, and faults that a test can give the rank first."""

import os
import resource
import sys

from lightning_distinit.cli import main


def run(first, options):
    if first:
        first()
    sys.exit(main(["doctor", *options]))


def allow_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))


def share_a_core_and_send_other_numbers():
    from lightning_distinit.doctor.probes import collectives

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    collectives._PERIOD -= int(os.environ["RANK"])


def share_a_core_with_two_busy_loops():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rank = os.getpid()
    for _ in range(2):
        if os.fork() == 0:
            while os.getppid() == rank:
                pass
            os._exit(0)


def lose_python():
    sys.executable = "/nonexistent/python"
