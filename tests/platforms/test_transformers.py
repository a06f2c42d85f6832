"""The Trainer of ``transformers``, stopped and resumed."""

import filecmp
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import lightning_distinit as distinit
from tests.support.actions import ask_to_stop, sleep
from tests.support.forked import bare_ranks, slurm_ranks, succeed
from tests.support.processes import ROOT, run

pytestmark = pytest.mark.platforms


def train(folder, signal_at=None, number=signal.SIGTERM, save_seconds=0, **arguments):
    """Two epochs of four steps. Returns the weights and the log, or the step at which it has stopped."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    from lightning_distinit.transformers import PreemptionCallback

    class Preempt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step + 1 == signal_at and args.process_index == 1:
                ask_to_stop(number)

    class AddToCheckpoint(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            Path(folder, f"checkpoint-{state.global_step}", f"extra.{args.process_index}").touch()

    class SlowToSave(Trainer):
        def save_model(self, *args, **kwargs):
            sleep(save_seconds)
            super().save_model(*args, **kwargs)

    torch.manual_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 8))]
    config = GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    usual = {"eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    trainer = SlowToSave(
        GPT2LMHeadModel(config),
        TrainingArguments(folder, use_cpu=True, **(usual | sizes | arguments)),
        train_dataset=rows,
        eval_dataset=rows[:4],
        callbacks=[Preempt(), PreemptionCallback(), AddToCheckpoint()],
    )
    try:
        trainer.train(get_last_checkpoint(folder) if Path(folder).exists() else None)
    except SystemExit as stop:
        assert stop.code == 143
        assert get_last_checkpoint(folder) == f"{folder}/checkpoint-{trainer.state.global_step}"
        assert Path(get_last_checkpoint(folder), f"extra.{trainer.args.process_index}").exists()
        return trainer.state.global_step
    log = [(one["step"], one.get("loss"), one.get("eval_loss")) for one in trainer.state.log_history]
    return [weight.tolist() for weight in trainer.model.parameters()], log


def set_up(**options):
    from lightning_distinit.accelerate import setup

    setup(cpu=True, **options)


def stop_in_every_kind_of_place():
    set_up()
    whole = train("whole")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert train("cut", signal_at=2) == 2
    assert not Path("scontrol.calls").exists()
    assert train("cut", signal_at=4, number=signal.SIGUSR1) == 4  # An epoch's last step.
    assert Path("scontrol.calls").read_text().count("requeue") == 1
    assert train("cut", signal_at=5) == 5
    assert train("cut") == whole

    # The evaluation after step 4 is no better than the one after step 2, and so cancels that step's save.
    best = {"save_strategy": "best", "metric_for_best_model": "loss", "learning_rate": 0.0}
    assert train("best", signal_at=4, eval_strategy="steps", eval_steps=2, **best) == 4
    assert train("best_epoch", signal_at=8, num_train_epochs=3, **best) == 9
    assert train("last", signal_at=8) == whole  # With no step left, the script may finish.


def test_it_ends_with_the_same_weights_and_log_wherever_it_was_stopped():
    succeed(stop_in_every_kind_of_place, slurm_ranks(2))


def save_slowly():
    set_up(stall_timeout=5)
    train("run", save_seconds=8, save_strategy="steps", save_steps=4, max_steps=4)


def test_the_trainers_own_slow_save_is_no_stall():
    succeed(save_slowly, slurm_ranks(2))


def train_with_both_handlers():
    with pytest.raises(ValueError, match="Leave out enable_jit_checkpoint"):
        train("run", enable_jit_checkpoint=True)
    with pytest.raises(distinit.LaunchError, match="PreemptionCallback can't reach the other ranks"):
        train("run")


def test_it_refuses_the_trainers_own_handler_and_ranks_that_have_not_called_setup():
    succeed(train_with_both_handlers, bare_ranks(2))


def test_only_its_own_module_imports_transformers():
    names = "import lightning_distinit.accelerate, lightning_distinit as d, sys; d.init, d.end_step"
    assert run([sys.executable, "-c", f"{names}; sys.exit('transformers' in sys.modules)"]).status == 0


@pytest.mark.timeout(600)
def test_the_fine_tuning_example_ends_with_the_same_bits_after_sigterm(start, tmp_path):
    def fine_tune(folder):
        command = [ROOT / "examples/fine_tune.py", folder, "--steps=6", "--length=16"]
        return start(command=command, env={"CUDA_VISIBLE_DEVICES": ""})

    def losses(folder):
        state = json.loads((tmp_path / folder / "checkpoint-6/trainer_state.json").read_text())
        return [entry["loss"] for entry in state["log_history"]]

    job = fine_tune("whole")
    assert job.finish(300) == [0, 0], job.output
    result = job.output[job.output.index("After 6 steps") :].splitlines()[0]

    job = fine_tune("cut")
    job.wait_for_output("'loss'")
    job.signal(signal.SIGTERM)
    assert job.finish(100) == [143, 143], job.output

    job = fine_tune("cut")
    assert job.finish(150) == [0, 0], job.output
    assert result in job.output and job.output.count("'loss'") < 6
    assert losses("cut") == losses("whole")
    weights = [tmp_path / folder / "checkpoint-6/model.safetensors" for folder in ("whole", "cut")]
    assert filecmp.cmp(*weights, shallow=False)
    for folder in ("whole", "cut"):  # They hold two gigabytes, and pytest keeps its folders.
        shutil.rmtree(tmp_path / folder)
