"""Writes a release's files: python -m tests.release.write_files NEW_FOLDER

The files in tests/data/release-0.1.0 came from commit ce837d2. Never write them again with a later one.
"""

import io
import json
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

from tests.release import job
from tests.support.forked import bare_ranks, values
from tests.support.processes import ROOT, run

OPTIONS = {
    "affinity": "node",
    "l2_fetch_granularity": 64,
    "stall_timeout": "0:20:00",
    "preemption_checkpoint": "run/preempted.ckpt",
    "timeout": "0:10:00",
}


def cli_arguments(module, strategy):
    plugin = {"class_path": f"{module}.SlurmAutoEnv", "init_args": {"auto_requeue": False}}
    return [
        f"--trainer.strategy={json.dumps({'class_path': f'{module}.{strategy}', 'init_args': OPTIONS})}",
        f"--trainer.plugins={json.dumps([plugin])}",
    ]


def print_config(package, module, strategy):
    """What ``LightningCLI`` would save. FSDP can't be run without a GPU."""
    sys.argv = ["train.py", "fit", *cli_arguments(module, strategy), "--print_config"]
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        model = import_module(f"{package}.demos.boring_classes").BoringModel
        import_module(f"{package}.cli").LightningCLI(model)
    return output.getvalue()


def write_checkpoints(target, folder):
    requeued = f"slurm-{job.JOB_ID}-fit1.ckpt"
    seen = {}
    for name, ranks, options, stop_signal in (
        ("preempted.ckpt", bare_ranks(2), {"preemption_checkpoint": "preempted.ckpt"}, signal.SIGTERM),
        (requeued, job.slurm_job(**job.fake_scontrol(folder)), {}, signal.SIGUSR1),
    ):
        seen[name] = [rank["seen"] for rank in values(job.fit, ranks, folder, options, stop_signal)]
        assert sum(map(len, seen[name])) < job.SAMPLES, "The job stopped after its first epoch. Try again."
        shutil.copy(folder / name, target)
    (target / "seen.json").write_text(json.dumps(seen) + "\n")


def write_configs(target, folder):
    arguments = cli_arguments("lightning_distinit", "AffinityDDPStrategy")
    arguments += ["--seed_everything=7", "--trainer.accelerator=cpu", "--trainer.max_epochs=1"]
    arguments += ["--trainer.logger=false", "--trainer.enable_progress_bar=false"]
    values(job.run_cli, bare_ranks(2), folder, arguments)
    shutil.copy(folder / "config.yaml", target)
    for name, *classes in job.PRINTED_CONFIGS:
        (target / name).write_text(values(print_config, [{}], *classes)[0])


def write_objects(target):
    import torch

    import lightning_distinit as distinit

    objects = {
        "layout": distinit.Layout({"data": -1, "model": 2}, world_size=4, rank=3),
        "info": distinit.DistInfo(1, 2, 1, 2, 0, torch.device("cpu"), "gloo", "slurm"),
        "stream": distinit.SideStream("load"),
        "strategy": distinit.AffinityDDPStrategy(affinity="node"),
        "plugin": distinit.SlurmAutoEnv(auto_requeue=False),
    }
    torch.save({"hyper_parameters": objects}, target / "objects.ckpt")


def write_machine_file(target):
    machine = ROOT / "tests/data/machines/aws-p4d.json"
    finished = run([sys.executable, "-m", "lightning_distinit", "topology", "--json", "--machine", machine])
    assert finished.status == 0, finished.output
    (target / "machine.json").write_text(finished.output)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoints(target, Path(folder))
        write_configs(target, Path(folder))
    write_machine_file(target)
    write_objects(target)
