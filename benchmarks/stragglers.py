"""How often a healthy rank is called slow, and how often a slow one is found.

python -m benchmarks.stragglers               simulated step times, judged by the real rule
python -m benchmarks.stragglers --real 20     so many real jobs beside a program that comes and goes
"""

import argparse
import random
import subprocess
import sys
import time

from lightning_distinit.monitor.messages import StepTimes
from lightning_distinit.monitor.stragglers import (
    STEPS_IN_A_WINDOW,
    WINDOWS_IN_A_ROUND,
    StepStatistics,
    gap_after,
)

STEP = 0.1


def jitter(generator):
    while True:
        yield generator.lognormvariate(0, 0.1)


def uneven_batches(generator):
    while True:
        yield generator.lognormvariate(0, 0.5)


def pauses(generator):
    while True:
        yield 1 + 10 * (generator.random() < 0.02)


def busy_neighbour(generator):
    """Half the speed for 3 s on average, about every 20 s."""
    while True:
        for factor, seconds in ((1, 17), (2, 3)):
            yield from [factor] * round(generator.expovariate(STEP * factor / seconds))


#: Each gives the factors by which one rank's steps take longer.
NOISE = {
    noise.__name__.replace("_", " "): noise for noise in (jitter, uneven_batches, pauses, busy_neighbour)
}


def named_in_simulated_fit(generator, noise, ranks, steps, slowdown=1):
    """Rank 0 has the slowdown. Each step lasts as long as its slowest rank."""
    statistics, sources = StepStatistics(ranks), [noise(generator) for _ in range(ranks)]

    def step():
        own = [STEP * next(source) for source in sources]
        own[0] *= slowdown
        return own

    windows, seconds, count, number = [], 0.0, 0, 0
    while steps > 0:
        timed = [step() for _ in range(STEPS_IN_A_WINDOW)]
        count += 1
        gap = gap_after(count)
        waited = sum(map(max, timed))
        seconds += waited + sum(max(step()) for _ in range(gap))
        windows.append([(sum(own), waited - sum(own)) for own in zip(*timed, strict=True)])
        steps -= STEPS_IN_A_WINDOW + gap
        if len(windows) == WINDOWS_IN_A_ROUND or steps <= 0:
            for rank, sums in enumerate(zip(*windows, strict=True)):
                means = [[round(1e6 * part / STEPS_IN_A_WINDOW) for part in pair] for pair in sums]
                computing, waiting = zip(*means, strict=True)
                statistics.add(
                    rank, StepTimes(1, number, seconds, (0,) * len(means), computing, waiting, steps <= 0)
                )
            windows, seconds, number = [], 0.0, number + 1
    return set(statistics.named)


def simulate():
    generator, sizes = random.Random(0), ((2, 200, 2000), (2, 10_000, 200), (64, 2000, 50))
    alarms = (f"False alarms, {ranks} ranks, {steps:,} steps" for ranks, steps, _ in sizes)
    print("| Noise |", " | ".join(alarms), "| Found at 1.25 times | Found at 2 times |")
    for name, noise in NOISE.items():
        cells = []
        for ranks, steps, fits in sizes:
            named = [named_in_simulated_fit(generator, noise, ranks, steps) for _ in range(fits)]
            cells.append(f"{sum(map(bool, named))} of {fits:,}")
        for slowdown in (1.25, 2):
            found = sum(
                named_in_simulated_fit(generator, noise, 2, 2000, slowdown) == {0} for _ in range(100)
            )
            cells.append(f"{found} of 100")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def train(seconds):
    import torch

    import lightning_distinit

    lightning_distinit.init("gloo")
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer, end, is_over = (
        torch.optim.SGD(model.parameters(), 0.01),
        time.monotonic() + seconds,
        torch.zeros(1),
    )
    while not is_over:
        for batch in torch.utils.data.DataLoader(torch.ones(256 * 20, 256), 256):
            model(batch).square().mean().backward()
            optimizer.step()
        torch.distributed.broadcast(is_over.fill_(time.monotonic() > end), 0)


def come_and_go():
    while True:
        time.sleep(random.expovariate(1 / 2))
        end = time.monotonic() + random.expovariate(1 / 0.5)
        while time.monotonic() < end:
            pass


def run_real_jobs(count):
    own = ["-m", "benchmarks.stragglers", "--role"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with subprocess.Popen([sys.executable, *own, "noise"]) as noise:
        try:
            jobs = [
                subprocess.run([*torchrun, *own, "rank"], capture_output=True, check=True)
                for _ in range(count)
            ]
        finally:
            noise.kill()
    print(f"{sum(b'In each step of' in job.stderr for job in jobs)} of {count} healthy jobs named a rank")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--real", type=int, metavar="JOBS")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.role:
        train(10) if arguments.role == "rank" else come_and_go()
    else:
        run_real_jobs(arguments.real) if arguments.real else simulate()


if __name__ == "__main__":
    main()
