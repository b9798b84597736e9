"""Trains a small model with Lightning's Trainer.

Run this command again with more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 with_lightning.py runs/example 10
"""

import os
import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardkeep.lightning import DDPStrategy


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def on_train_start(self) -> None:
        self.print(f"going on from step {self.global_step}")

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters())


folder, steps = sys.argv[1], int(sys.argv[2])
saver = ModelCheckpoint(folder, every_n_train_steps=5, save_last=True)
trainer = lightning.Trainer(
    strategy=DDPStrategy(),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_steps=steps,
    callbacks=[saver],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(600, 8), 4), ckpt_path="last")
Model.load_from_checkpoint(saver.best_model_path)  # After `fit`, this is Lightning's own file.
