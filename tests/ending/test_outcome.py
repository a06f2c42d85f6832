"""What is known of a job the morning after: its step, its memory, its slow ranks and its ``report_file``."""

import json
import os
import re
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_distinit
from lightning_distinit.monitor.memory import MemoryWatch
from tests.ending.test_deadlocks import save
from tests.frontends.loop import loop_command
from tests.support.actions import ask_to_stop, boom, kill
from tests.support.model import make_trainer
from tests.support.requirements import needs_fully_shard_on_cpu, needs_gloo_record
from tests.support.scripts import python

REPORT = {"report_file": "reports/outcome.json"}
HOST = os.uname().nodename


def outcome(job):
    job.finish()
    assert [path.name for path in (job.folder / "reports").iterdir()] == ["outcome.json"]
    return json.loads((job.folder / "reports/outcome.json").read_text())


def test_a_finished_job(start):
    report = outcome(start(strategy=REPORT))
    launch, ranks = report.pop("launch"), report.pop("ranks")
    assert launch == {
        "launcher": "slurm",
        "job": launch["job"],
        "world_size": 2,
        "num_nodes": 1,
        "backend": "gloo",
    }
    assert [(one["rank"], one["host"], one["device"], one["last_step"]) for one in ranks] == [
        (0, HOST, "cpu", 12),
        (1, HOST, "cpu", 12),
    ]
    assert [phase for phase, seconds in report.pop("step_time").items() if seconds > 0] == [
        "data",
        "computing",
        "waiting",
    ]
    assert report == {
        "version": 1,
        "status": "finished",
        "last_step": 12,
        "slow_ranks": [],
        "stalls": [],
        "failure": None,
    }


def test_an_exception_gives_its_step_and_its_stack(start):
    job = start(strategy=REPORT, at={"step7": {"1": boom}})
    report = outcome(job)
    message = f"rank 1 on {HOST} raised ValueError: the user's own bug (step 7)"
    assert f"ending the job: {message}\n" in job.output
    assert (report["status"], report["last_step"]) == ("failed", 7)
    assert [report["failure"][key] for key in ("kind", "message", "rank", "host")] == [
        "exception",
        message,
        1,
        HOST,
    ]
    assert "in boom" in report["failure"]["stack"]


def test_a_killed_rank_0_gives_its_step_and_its_memory(start):
    job = start(command=loop_command(options=REPORT, at={5: {0: kill}}, reports_steps=False))
    message = outcome(job)["failure"]["message"]
    assert re.search(r"SIGKILL.*; it last used [\d.]+ [MG]iB.* of .* [\d.]+ GiB \(step 4\)", message), message
    assert "lack of memory" not in message
    assert message in job.output


@pytest.mark.slow
@needs_gloo_record
def test_a_deadlock_has_the_whole_stack_of_each_group(start):
    failure = outcome(start(3, strategy=REPORT, at={"step2": {"1": save}}))["failure"]
    assert [(group["ranks"], group["collective"]) for group in failure["groups"]] == [
        ([1], "barrier"),
        ([0, 2], "all_reduce"),
    ]
    assert (failure["kind"], failure["rank"]) == ("deadlock", None)
    assert all("in _run_stage" in group["stack"] for group in failure["groups"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "status"),
    [
        ({"at": {"step2": {"0": ask_to_stop}}}, "stopped"),
        ({"ranks": 1}, "finished"),
        ({"launcher": "fork"}, "finished"),
    ],
)
def test_other_endings(start, plan, status):
    assert outcome(start(strategy=REPORT, **plan))["status"] == status


@pytest.mark.slow
def test_a_file_that_cannot_be_written_costs_one_warning(start, tmp_path):
    (tmp_path / "reports").write_text("mine")
    job = start(strategy=REPORT)
    assert job.finish() == [0, 0]
    assert job.output.count("outcome.json' can't be written") == 1
    assert (tmp_path / "reports").read_text() == "mine"


@pytest.mark.parametrize("value", ["", ".", "logs/", True, "true", 3, "s3://bucket/a.json", "a\0b"])
def test_a_bad_path_is_refused(value):
    with pytest.raises(ValueError, match=re.escape(f"report_file={value!r} is not the path of a local file")):
        lightning_distinit.AffinityDDPStrategy(report_file=value)


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("0::/job/task\ncgroup2 cgroup2 rw", ("memory.max", "memory.current", "memory.events")),
        (
            "4:memory:/job/task\ncgroup cgroup rw,memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control"),
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_lack_of_memory_is_claimed_only_after_a_new_kill(tmp_path, kind, files):
    (membership, filesystem), (limit, use, kills) = kind.split("\n"), files
    (tmp_path / "job/task").mkdir(parents=True)
    contents = {
        "cgroup": membership,
        "mountinfo": f"1 1 0:1 / {tmp_path} rw - {filesystem}",
        "statm": f"9 {2**28 // os.sysconf('SC_PAGE_SIZE')} 0",
        f"job/{limit}": 2**30,
        f"job/{use}": 2**29,
        f"job/task/{limit}": "max",
        f"job/task/{kills}": "oom_kill_disable 0\noom_kill 3\n",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(str(text))
    watch = MemoryWatch(tmp_path)
    watch.sample()
    assert watch.describe() == "it last used 256 MiB, and its cgroup 512 MiB of its limit of 1.0 GiB"
    assert not watch.has_run_out()
    (tmp_path / f"job/task/{kills}").write_text("oom_kill 4\n")
    watch.sample()
    assert watch.has_run_out()
    for _ in range(10):  # It was some other process.
        watch.sample()
    assert not watch.has_run_out()


STEPS, STEP, DELAY = 110, 0.02, 0.06


def pause(phase, slow_phase):
    """A sleep takes as long on a busy machine."""
    time.sleep(STEP / 2 + DELAY * (phase == slow_phase and lightning_distinit.get_rank() == 1))


def batches(slow_phase):
    def collate(items):
        pause("data", slow_phase)
        return torch.ones(len(items), 2)

    return DataLoader(range(2 * STEPS), batch_size=2, collate_fn=collate)


class Timed(LightningModule):
    def __init__(self, slow_phase):
        super().__init__()
        self.slow_phase, self.layers = (
            slow_phase,
            torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
        )

    def forward(self, batch):
        pause("computing", self.slow_phase)
        return self.layers(batch).sum()

    def training_step(self, batch):
        loss = self(batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_with_a_trainer(slow_phase):
    make_trainer(REPORT, use_distributed_sampler=False).fit(Timed(slow_phase), batches(slow_phase))


def fit_by_hand(slow_phase):
    lightning_distinit.init("gloo", **REPORT)
    model = DistributedDataParallel(Timed(None))
    first, second = (model.module.configure_optimizers() for _ in range(2))
    for step, batch in enumerate(batches(slow_phase)):
        model(batch).backward()
        (second if step else first).step()
        pause("computing", slow_phase)  # The other rank waits for this where DDP sends BatchNorm's buffers.


@pytest.mark.slow
@pytest.mark.parametrize("fit", [fit_with_a_trainer, fit_by_hand])
@pytest.mark.parametrize(
    ("phase", "words"), [("data", "to get its batch"), ("computing", "that time computing")]
)
def test_a_slow_rank_is_named_by_the_end(start, fit, phase, words):
    job = start(command=python(fit, phase))
    report = outcome(job)
    assert len(re.findall(f"rank 1 on {HOST}.* the others wait .*{words}", job.output)) == 1, job.output
    (slow,), (first, second) = report["slow_ranks"], (one["step_time"] for one in report["ranks"])
    assert (slow["rank"], slow["host"], slow["phase"]) == (1, HOST, phase)
    assert report["last_step"] == STEPS
    assert second[phase] >= DELAY > first[phase]
    assert first["waiting"] > second["waiting"]


def compiled_step():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.parameters())

    @torch.compile(backend="eager")
    def step(batch):
        model(batch).square().sum().backward()
        optimizer.step()

    return model, step


def compiled_model(has_compiled_autograd=False):
    torch._dynamo.config.optimize_ddp = "python_reducer" if has_compiled_autograd else True
    model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.01), torch.compile(model, backend="eager")
    compiler = torch.compile(backend="eager")

    def step(batch):
        loss = compiled(batch).square().sum()
        with torch._dynamo.compiled_autograd._enable(compiler) if has_compiled_autograd else nullcontext():
            loss.backward()
        optimizer.step()

    return model, step


def optimizers_in_the_backward_pass():
    """fully_shard calls the parameters' hooks by itself."""
    model = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    optimizers = {one: torch.optim.SGD([one], 0.01, foreach=False) for one in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda one: optimizers[one].step())
    return model, lambda batch: model(batch).square().sum().backward()


def train_in_delicate_ways(is_watched):
    """Leaves the weights, and how much torch has compiled."""
    lightning_distinit.init("gloo", failure_guard=is_watched)
    torch.manual_seed(0)
    seen, counters = [], torch._dynamo.utils.counters
    for way in (
        optimizers_in_the_backward_pass,
        compiled_model,
        compiled_step,
        partial(compiled_model, True),
    ):
        model, step = way()
        for batch in DataLoader(torch.rand(400, 2), 2):
            step(batch)
        weights = str([one.detach().sum() for one in model.parameters()])
        seen.append([weights, counters["stats"]["unique_graphs"], counters["compiled_autograd"]["captures"]])
        del counters["compiled_autograd"]
    Path(f"seen.{is_watched}.{lightning_distinit.get_rank()}").write_text(json.dumps(seen))


@pytest.mark.slow
@needs_fully_shard_on_cpu
def test_timing_changes_no_result_and_makes_torch_compile_nothing_more(start, tmp_path):
    for is_watched in (True, False):
        job = start(command=python(train_in_delicate_ways, is_watched))
        assert job.finish(100) == [0, 0], job.output
        assert "recompile" not in job.output
    assert (tmp_path / "seen.True.0").read_text() == (tmp_path / "seen.False.0").read_text()


class Manual(Timed):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.layers(batch).sum())
        self.optimizers().step()


def fit_a_compiled_manual_step():
    make_trainer().fit(torch.compile(Manual(None), backend="eager"), DataLoader(torch.ones(8, 2), 2))


@pytest.mark.slow
def test_a_compiled_step_with_manual_backward_traces_nothing_of_ours(start):
    job = start(command=python(fit_a_compiled_manual_step))
    assert job.finish(100) == [0, 0], job.output
    assert "does not know how to trace" not in job.output
