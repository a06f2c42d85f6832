"""Stock Lightning's step time over ours, and over a hand-written loop's: make bench

One rank per GPU, or two CPU ranks where there is none. Every round runs each variant once, in shuffled order,
and a ratio compares two runs of one round. With one GPU, the per-step broadcast that Lightning makes in every
job of several ranks is called by hand; "stock, as one rank" is the row without it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks import workloads

EVERYWHERE = [
    "stock",
    "stock again",
    "ours",
    "ours without placement",
    "ours without the guard",
    "hand-written loop",
]
ON_GPUS = ["ours without L2 tuning", "ours with L2 at 32", "torch.numa", "Accelerate"]


def run_ranks(plan, ranks, busy):
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "NODE_RANK": 0}
    # In a Slurm job too, these are ranks that we start here, and stock Lightning must see that.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.variants", json.dumps(plan)],
            env=environ | {k: str(v) for k, v in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()},
        )
        for rank in range(ranks)
    ]
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(1)
    finally:
        for process in processes + loops:
            process.kill()
            process.wait()
    if any(statuses):
        sys.exit(f"A rank failed: {statuses}")


def read(results):
    """For each workload and variant: seconds a step by round. And each workload's distinct final weights."""
    seconds, weights = defaultdict(lambda: defaultdict(dict)), defaultdict(set)
    for name, variant, turn, time_taken, digest in map(json.loads, results.read_text().splitlines()):
        seconds[name][variant][turn] = time_taken
        weights[name] |= {digest} - {None}
    return seconds, weights


def ratios(runs, variant):
    """The lower quartile, the median and the upper quartile."""
    found = [runs["stock"][turn] / seconds for turn, seconds in runs[variant].items()]
    return statistics.quantiles(found, n=4, method="inclusive")


def tables(seconds, weights, variants):
    def times(runs, variant):
        milliseconds = [1e3 * one for one in runs[variant].values()]
        return f"{statistics.median(milliseconds):.2f} / {statistics.mean(milliseconds):.2f}"

    def ratio(runs, variant):
        return "{1:.2f} ({0:.2f}-{2:.2f})".format(*ratios(runs, variant))

    def table(heading, cell, variants, *more):
        rows = [[heading, *seconds], ["---"] * (len(seconds) + 1)]
        rows += [[variant, *(cell(runs, variant) for runs in seconds.values())] for variant in variants]
        return "\n".join(f"| {' | '.join(row)} |" for row in [*rows, *more])

    agreement = [
        "same weights in all runs",
        *("yes" if len(weights[name]) == 1 else "no" for name in seconds),
    ]
    return [
        table("Speed over stock's", ratio, variants[1:], agreement),
        table("ms a step: median / mean", times, variants),
    ]


def plot(seconds, variants, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.5 + 2.4 * len(seconds), 1.4 + 0.3 * len(variants)), layout="constrained")
    panels = figure.subplots(1, len(seconds), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (name, runs) in zip(panels, seconds.items(), strict=True):
        panel.axvline(1, color="0.7", linewidth=1)
        for variant in reversed(variants[1:]):
            low, median, high = ratios(runs, variant)
            colour = "tab:blue" if variant == "ours" else "0.35"
            panel.errorbar(median, variant, xerr=[[median - low], [high - median]], fmt="o", color=colour)
        panel.set_title(name, fontsize=10)
    figure.suptitle(title)
    figure.supxlabel(
        "stock's step time over the variant's: median and quartiles; right is faster", fontsize=9
    )
    figure.savefig(path, dpi=110)


def main():
    gpus = torch.cuda.device_count()
    names = list(workloads.GPU if gpus else workloads.CPU)
    variants = EVERYWHERE + ON_GPUS * bool(gpus) + ["stock, as one rank"] * (gpus == 1)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=9, metavar="2..99")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--variants", nargs="+", choices=variants[1:], default=variants[1:])
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="run N busy loops beside the ranks")
    parser.add_argument("--output", type=Path, default=Path("bench-results"), help="a folder")
    options = parser.parse_args()
    variants, results = ["stock", *options.variants], options.output / "step_time.jsonl"
    options.output.mkdir(parents=True, exist_ok=True)
    results.write_text("")
    plan = {"device": "cuda" if gpus else "cpu", "workloads": options.workloads, "variants": variants}
    plan |= {"rounds": options.rounds, "results": str(results), "first_port": 20_000 + os.getpid() % 5000}
    run_ranks(plan, gpus or 2, options.busy)

    seconds, weights = read(results)
    ranks = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "2 CPU ranks"
    ranks += f", busy loops: {options.busy}" if options.busy else ""
    title = (
        f"{ranks}, {len(os.sched_getaffinity(0))} CPUs, torch {torch.__version__}, {options.rounds} rounds"
    )
    text = "\n\n".join([title, *tables(seconds, weights, variants)]) + "\n"
    print(text)
    (options.output / "step_time.md").write_text(text)
    plot(seconds, variants, title, options.output / "step_time.png")


if __name__ == "__main__":
    main()
