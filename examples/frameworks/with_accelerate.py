"""Trains a small model with Accelerate.

Run this command again with more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 with_accelerate.py runs/example 10
"""

import sys
from pathlib import Path

import torch
from accelerate.utils import ProjectConfiguration

from shardkeep.accelerate import Accelerator


class Progress:
    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


folder, steps = sys.argv[1], int(sys.argv[2])
project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(project_config=project, cpu=not torch.cuda.is_available())
model = torch.nn.Linear(8, 8)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.register_for_checkpointing(progress := Progress())
try:
    accelerator.load_state()
except FileNotFoundError:
    accelerator.print("there is no checkpoint yet")
accelerator.print(f"going on from step {progress.step}")

while progress.step < steps:
    accelerator.backward(model(torch.randn(4, 8, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    progress.step += 1
    if progress.step % 5 == 0:
        accelerator.save_state()
accelerator.save_model(model, Path(folder, "final"))
accelerator.end_training()
