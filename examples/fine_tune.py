"""Fine-tunes a small language model on Python's reference manual, and survives any number of preemptions.

Run it alone, or under accelerate launch, torchrun, srun or mpirun. After SIGTERM, run the same command again:
it ends with the weights that it would have had. Under Slurm, add "#SBATCH --signal=USR1@120", and the job
requeues itself before each time limit.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from lightning_distinit.accelerate import setup
from lightning_distinit.transformers import PreemptionCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for this experiment alone, which resumes from what is there")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--length", type=int, default=128, help="the tokens in a sample")
options = parser.parse_args()

setup(seed=0)

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)
model.get_input_embeddings().requires_grad_(False)

tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]
arguments = TrainingArguments(
    str(options.folder),
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    lr_scheduler_type="cosine",
    dataloader_num_workers=1,
    logging_steps=1,
    save_steps=100,
    save_total_limit=2,
    disable_tqdm=True,
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=samples[8:],
    eval_dataset=samples[:8],
    callbacks=[PreemptionCallback()],
)

# The Trainer writes this file last, so a checkpoint that SIGKILL has cut short is passed over.
complete = [state.parent for state in options.folder.glob("checkpoint-*/trainer_state.json")]
latest = max(complete, key=lambda folder: int(folder.name.removeprefix("checkpoint-")), default=None)
trainer.train(resume_from_checkpoint=latest and str(latest))

loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"After {trainer.state.global_step} steps, the loss on unseen text is {loss!r}")
