"""The session owns all process state, and takes back what it has done."""

import ast
import faulthandler
import logging
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from loguru import logger

import lightning_distinit as distinit
from lightning_distinit import session
from lightning_distinit.cli import main
from tests.support.forked import slurm_ranks, values
from tests.support.model import fit
from tests.support.processes import ROOT


def snapshot():
    return {
        "variables": dict(os.environ),
        "cpus": os.sched_getaffinity(0),
        "pool": torch.get_num_threads(),
        "group": dist.is_initialized(),
        "exit": os._exit,
        "faulthandler": faulthandler.is_enabled(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "records": logging.getLogRecordFactory(),
        "filters": [
            name for name, one in logging.root.manager.loggerDict.items() if getattr(one, "filters", [])
        ],
        "loguru": (logger._core.patcher, logger._core.handlers[0]._levelno),
        "threads": [thread.name for thread in threading.enumerate() if thread.name.startswith("distinit")],
    }


def differences(before):
    return sorted(name for name, value in snapshot().items() if value != before[name])


def start_and_close():
    before = snapshot()
    distinit.init("gloo", stall_timeout=timedelta(minutes=5))
    logging.getLogger("lightning").warning("This logger gets our filter.")
    changed = differences(before)
    distinit.barrier()
    session.current().close()
    deadline = time.monotonic() + 20  # Our threads notice within their polling intervals.
    while snapshot()["threads"] and time.monotonic() < deadline:
        time.sleep(0.05)
    return changed, differences(before), fit()["group"]


def test_close_leaves_the_process_as_it_was_and_ready_for_another_start():
    (_, left_0, group_0), (changed, left_1, group_1) = values(start_and_close, slurm_ranks(2))
    assert {"variables", "group", "exit", "signals", "records", "filters", "loguru", "threads"} <= set(
        changed
    )
    assert (left_0, left_1, group_0, group_1) == ([], [], [0, 2], [1, 2])


def fork_in_a_run():
    before = snapshot()
    distinit.init("gloo", stall_timeout=timedelta(minutes=5))
    if (child := os.fork()) == 0:
        own, left = session.current(), differences(before)
        Path(f"child of {os.getppid()}").write_text(
            str([own.monitor, own.runs, "exit" in left, "signals" in left])
        )
        os._exit(3)
    os.waitpid(child, 0)
    distinit.barrier()
    return Path(f"child of {os.getpid()}").read_text(), session.current().monitor.has_coordinator


def test_a_fork_leaves_the_job_and_its_parent_stays():
    assert values(fork_in_a_run, slurm_ranks(2)) == [("[None, [], False, False]", True)] * 2


def test_no_other_module_has_mutable_state():
    """Tables that never change have upper-case names."""
    found = []
    for path in ROOT.glob("lightning_distinit/**/*.py"):
        tree = ast.parse(path.read_text())
        found += [(path.name, *node.names) for node in ast.walk(tree) if isinstance(node, ast.Global)]
        for node in tree.body:
            targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            found += [
                (path.name, name) for name in names if name.islower() and not name.endswith(("__", "_log"))
            ]
    assert found == [("session.py", "_session")]


def test_every_module_and_class_has_a_docstring():
    missing = [
        (path.name, getattr(node, "name", ""))
        for path in ROOT.glob("lightning_distinit/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert missing == []


def test_the_version_is_in_the_changelog(capsys):
    try:
        main(["--version"])
    except SystemExit as end:
        assert not end.code
    assert capsys.readouterr().out == f"lightning-distinit {distinit.__version__}\n"
    assert f"\n## {distinit.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
