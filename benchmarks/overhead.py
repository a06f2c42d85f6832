"""What we add to start-up, to a clean exit and to memory: python -m benchmarks.overhead

Two CPU ranks train for two steps, in new processes. Start-up runs from after Lightning is imported to the
first step; exit from the script's last line until the rank has gone. Memory is the resident size of rank 0,
which has the most helpers, and of those helpers; pages that they share are counted for each.
"""

import argparse
import compileall
import json
import os
import statistics
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.forked import bare_ranks
from tests.support.processes import ROOT, TAG, clean_environment
from tests.support.scripts import python
from tests.support.zygote import Zygote, without_python

ARGUMENTS = {"stock": {"strategy": "ddp", "plugin": False}, "ours": {}}


def rank(arguments):
    from lightning.pytorch.callbacks import LambdaCallback

    from tests.support.model import fit

    os.environ["HELPER_OF"] = str(os.getpid())
    began, steps = time.monotonic(), []
    watch = LambdaCallback(on_train_batch_start=lambda *_: steps.append(time.monotonic()))
    fit({**arguments, "callbacks": [watch], "devices": 2, "max_steps": 2})
    memory = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_helper = "-S" in process.cmdline() and process.environ().get("HELPER_OF") == str(os.getpid())
            memory += process.memory_info().rss * (is_helper or process.pid == os.getpid())
    Path(f"result{os.environ['RANK']}").write_text(json.dumps([steps[0] - began, memory, time.monotonic()]))


def measure(zygote, arguments):
    with tempfile.TemporaryDirectory() as folder:
        from benchmarks.overhead import rank  # By this name, not as a part of __main__.

        command = without_python(python(rank, arguments))
        pids = [zygote.start(command, e, Path(folder, "log"), folder) for e in bare_ranks(2)]
        while pids[0] not in zygote.statuses:
            time.sleep(0.002)
        ended = time.monotonic()
        while pids[1] not in zygote.statuses:
            time.sleep(0.01)
        assert not any(zygote.statuses[pid] for pid in pids), Path(folder, "log").read_text()
        start_up, memory, last_line = json.loads(Path(folder, "result0").read_text())
    return start_up, ended - last_line, memory / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    compileall.compile_dir(ROOT / "lightning_distinit", quiet=1)  # As pip does.
    zygote = Zygote(clean_environment(**{TAG: uuid.uuid4().hex}), "tests.support.preload_libraries")
    rounds = [[measure(zygote, one) for one in ARGUMENTS.values()] for _ in range(parser.parse_args().rounds)]
    zygote.close()
    print("| Median | Start-up | Exit | Memory |\n| --- | --- | --- | --- |")
    for name, runs in zip(ARGUMENTS, zip(*rounds, strict=True), strict=True):
        print(
            "| {} | {:.2f} s | {:.2f} s | {:.0f} MB |".format(
                name, *map(statistics.median, zip(*runs, strict=True))
            )
        )


if __name__ == "__main__":
    main()
