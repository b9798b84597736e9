"""Trains a small model with the Trainer of transformers.

Run this command again with more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 with_transformers.py runs/example 10
"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from shardkeep.transformers import Trainer

folder, steps = sys.argv[1], int(sys.argv[2])
config = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2)
texts = [{"input_ids": one, "labels": one} for one in torch.arange(960).remainder(61).view(-1, 8)]
arguments = TrainingArguments(
    folder,
    max_steps=steps,
    save_steps=5,
    save_total_limit=2,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=texts)
last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
print(f"going on from step {last.rpartition('-')[2] if last else 0}")
trainer.train(resume_from_checkpoint=last)
trainer.save_model()  # The final model, for `from_pretrained`.
