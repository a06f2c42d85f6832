"""The files that release 0.1.0 wrote still work. ``write_files.py`` shows how they were made."""

import json
import shutil
import signal
import sys
from importlib import import_module

import pytest
import torch
import yaml

from tests.release import job, objects
from tests.release.job import STORED
from tests.support.forked import bare_ranks, succeed, values
from tests.support.processes import run
from tests.support.requirements import needs_versions_of_stored_configs
from tests.support.scripts import python

SEEN = json.loads((STORED / "seen.json").read_text())
REQUEUED = f"slurm-{job.JOB_ID}-fit1.ckpt"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return values(job.fit, bare_ranks(2), tmp_path_factory.mktemp("undisturbed"), {})


def check_resumed(outcomes, name, undisturbed):
    """The two runs together trained on each sample once, and in the order of a run that never stopped."""
    samples = []
    for before, outcome, whole in zip(SEEN[name], outcomes, undisturbed, strict=True):
        after = outcome.value
        assert before and after["seen"]
        assert before + after["seen"] == whole["seen"]
        assert (after["status"], after["step"]) == (0, whole["step"])
        assert after["weights"] == pytest.approx(whole["weights"], abs=1e-6)
        assert "repeat or miss samples" not in outcome.output
        samples += before + after["seen"]
    assert sorted(samples) == list(range(job.SAMPLES))


def test_a_preempted_job_goes_on_with_the_unseen_samples(tmp_path, undisturbed):
    path = shutil.copy(STORED / "preempted.ckpt", tmp_path)
    outcomes = succeed(job.fit, bare_ranks(2), tmp_path, {"preemption_checkpoint": path}, None, path)
    check_resumed(outcomes, "preempted.ckpt", undisturbed)


def test_a_requeued_job_finds_its_checkpoint_and_goes_on(tmp_path, with_fake_scontrol, undisturbed):
    shutil.copy(STORED / REQUEUED, tmp_path)
    outcomes = succeed(job.fit, job.slurm_job(SLURM_RESTART_COUNT=1, **with_fake_scontrol), tmp_path, {})
    check_resumed(outcomes, REQUEUED, undisturbed)


@pytest.mark.parametrize(
    ("stop_signal", "name", "commands"),
    [(signal.SIGTERM, "preempted.ckpt", ""), (signal.SIGUSR1, REQUEUED, f"requeue {job.JOB_ID}\n")],
    ids=["SIGTERM", "SIGUSR1"],
)
def test_a_stop_writes_the_same_file_as_before(tmp_path, with_fake_scontrol, stop_signal, name, commands):
    """The job has no last epoch, so the test holds at whichever step the ranks agree on."""
    log = tmp_path / "scontrol.log"
    log.touch()
    options = {"preemption_checkpoint": "preempted.ckpt"}
    ranks = values(job.fit, job.slurm_job(**with_fake_scontrol), tmp_path, options, stop_signal)

    assert [path.name for path in tmp_path.glob("*.ckpt")] == [name]
    new, old = (torch.load(folder / name, weights_only=True) for folder in (tmp_path, STORED))
    assert [(rank["status"], rank["step"]) for rank in ranks] == [(143, new["global_step"])] * 2
    assert new.keys() >= old.keys()
    assert log.read_text() == commands


@needs_versions_of_stored_configs
def test_the_saved_config_trains_and_is_saved_with_the_same_values(tmp_path):
    outcomes = succeed(job.run_cli, bare_ranks(2), tmp_path, [f"--config={STORED / 'config.yaml'}"])
    assert sorted(outcomes[0].value + outcomes[1].value) == list(range(job.SAMPLES))
    assert "launcher torchrun, 2 ranks" in outcomes[0].output
    check_same_classes(yaml.safe_load((tmp_path / "config.yaml").read_text()), "config.yaml")


@pytest.mark.parametrize(("name", "package", "module", "strategy"), job.PRINTED_CONFIGS)
@needs_versions_of_stored_configs
def test_a_printed_config_builds_our_classes(name, package, module, strategy):
    (config,) = values(build_from_config, [{}], name, package, module, strategy)
    check_same_classes(config, name)


def build_from_config(name, package, module, strategy):
    """Have ``LightningCLI`` build the strategy and the plugin, but not use them: FSDP would need a GPU."""

    class Reader(import_module(f"{package}.cli").LightningCLI):
        def instantiate_trainer(self):
            return import_module(package).Trainer(accelerator="cpu", logger=False)

        def fit(self, **_):
            """Takes the place of the Trainer's ``fit``."""

    sys.argv = ["train.py", "fit", f"--config={STORED / name}"]
    cli = Reader(import_module(f"{package}.demos.boring_classes").BoringModel)
    built, ours = cli.config_init.fit.trainer, import_module(module)
    assert type(built.strategy) is getattr(ours, strategy)
    assert [(type(plugin), plugin.auto_requeue) for plugin in built.plugins] == [(ours.SlurmAutoEnv, False)]
    return yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))["fit"]


def check_same_classes(config, name):
    """The class paths are the stored ones, and every stored argument has kept its value."""
    new, old = config["trainer"], yaml.safe_load((STORED / name).read_text())["trainer"]
    for now, before in ((new["strategy"], old["strategy"]), (*new["plugins"], *old["plugins"])):
        assert now["class_path"] == before["class_path"]
        assert {key: now["init_args"][key] for key in before["init_args"]} == before["init_args"]


def test_a_checkpoint_that_holds_our_objects_opens_before_the_package_is_imported():
    finished = run(python(objects.print_stored))
    assert finished.output.endswith("[2, 3] 1 None AffinityDDPStrategy False\n"), finished.output
