"""Simulates the L2 trial: how often it switches wrongly, which gains it finds, and what it costs.

    python -m benchmarks.l2_trial --fits 2000

Each seed makes up a fit, with its own step time, noise, loader stalls, GPU queue and kind of driver.
"""

import argparse
import math
import random
import statistics
from dataclasses import dataclass

from lightning_distinit.gpu.l2_trial import Trial

#: The GPU's time for a step at 32 and at 128 bytes, relative to the default of 64.
CASES = {
    "no effect": (1, 1),
    "both 2% slower": (1.02, 1.02),
    "both 80% slower": (1.8, 1.8),
    "32 saves 5%": (0.95, 1.05),
    "32 saves 20%": (0.8, 1.36),
    "32 saves 45%": (0.55, 1.8),
    "128 saves 20%": (1.2, 0.8),
}
#: What setting the size does to queued work: the call waits for it, changes it, or leaves it alone.
DRIVERS = ("waits", "changes", "leaves")
SET_SECONDS, AGREE_SECONDS, EVENT_SECONDS = 0.0006, 0.0005, 0.00001


@dataclass
class Event:
    time: float | None = None

    def query(self):
        return self.time is not None

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


class Gpu:
    """Runs steps once the host is more than ``lag`` ahead. ``lost`` is the time that the trial has cost."""

    def __init__(self, factors, seed, driver=None, lag=None):
        draw = self.random = random.Random(seed)
        self.factors = {32: factors[0], 64: 1, 128: factors[1]}
        self.driver, self.lag = driver or draw.choice(DRIVERS), lag or draw.choice([0, 1, 1, 2, 4, 20])
        self.seconds = 10 ** draw.uniform(-3, 0)
        self.noise, self.memory = 10 ** draw.uniform(-2.5, -1), draw.choice([0, 0.5, 0.95])
        self.drift, self.drift_period = draw.uniform(0, 0.1), 10 ** draw.uniform(1, 5)
        self.stall, self.stall_period = draw.choice([0, 0.2, 1, 10]), round(2 ** draw.uniform(1, 7))
        self.stall_phase = draw.randrange(self.stall_period)
        self.size, self.queue, self.step = 64, [], 0
        self.now = self.lost = self.level = 0.0

    def set_size(self, size):
        if self.driver == "waits":
            self.run(leaving=0)
            self.spend(self.seconds / 2)
        self.size = size
        self.spend(SET_SECONDS)

    def record_event(self):
        self.lost += EVENT_SECONDS
        self.queue.append(Event())
        return self.queue[-1]

    def agree(self, step, proposal):
        self.spend(AGREE_SECONDS)
        return proposal

    def spend(self, seconds):
        self.now += seconds
        self.lost += seconds

    def train_step(self):
        self.queue.append((self.step, self.size))
        self.step += 1
        self.run(leaving=2 * self.lag)  # Each step comes with an event.

    def skip_to(self, step):
        """Only the steps around a round are simulated. Those before it fill the queue."""
        self.run(leaving=0)
        self.step = step - self.lag
        while self.step < step:
            self.queue.append(Event())
            self.train_step()

    def run(self, leaving):
        while len(self.queue) > leaving or (self.queue and isinstance(self.queue[0], Event)):
            work = self.queue.pop(0)
            if isinstance(work, Event):
                work.time = self.now
                continue
            step, size = work
            factor = self.factors[self.size if self.driver == "changes" else size]
            seconds = self.seconds * self.noise_at(step)
            has_stalled = step % self.stall_period == self.stall_phase
            self.now += seconds * factor + has_stalled * self.stall * self.seconds
            self.lost += self.seconds * max(0, factor - 1)  # What a faster size saves is not set against it.

    def noise_at(self, step):
        """Autocorrelated noise, a slow wave, and in one step of 30 a delay with a heavy tail."""
        draw = self.random
        self.level = self.memory * self.level + math.sqrt(1 - self.memory**2) * draw.gauss(0, self.noise)
        delay = 0.2 * draw.paretovariate(1.2) if draw.random() < 1 / 30 else 0
        return math.exp(self.level) * (1 + self.drift * math.sin(math.tau * step / self.drift_period)) + delay


@dataclass
class Result:
    size: int
    steps: int
    cost: float
    """The largest share of its time that the fit would have lost, had it ended at the worst step."""


def simulate(factors, seed, **fixed):
    gpu = Gpu(factors, seed, **fixed)
    trial, cost = Trial(64, gpu.set_size, gpu.record_event, gpu.agree, seed=seed + 10**9), 0.0
    while (plan := trial.plan).sizes:
        gpu.skip_to(plan.start)
        while trial.plan is plan:
            trial.before_step(gpu.step)
            gpu.train_step()
        if not trial.plan.choice:
            gpu.run(leaving=0)
        cost = max(cost, gpu.lost / (plan.start * gpu.seconds))
    return Result(gpu.size, gpu.step, cost)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=2000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print("| Case | Wrong switches | Gain found | Median step of the switch | Highest cost |")
    print("| --- | --- | --- | --- | --- |")
    for name in arguments.cases:
        factors = dict(zip((32, 128), CASES[name], strict=True))
        results = [simulate(CASES[name], seed) for seed in range(arguments.fits)]
        wrong = sum(one.size != 64 and factors[one.size] >= 1 for one in results)
        steps = [one.steps for one in results if factors.get(one.size, 1) < 1]
        found = f"{len(steps) / len(results):.1%} | {statistics.median(steps):,.0f}" if steps else "|"
        print(f"| {name} | {wrong} of {len(results):,} | {found} | {max(one.cost for one in results):.3%} |")


if __name__ == "__main__":
    main()
