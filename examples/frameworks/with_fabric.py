"""Trains a small model with Lightning Fabric, under FSDP2.

Run this command again with more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 with_fabric.py runs/example 10
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from shardkeep.fabric import ModelParallelStrategy

folder, steps, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["WORLD_SIZE"])
strategy = ModelParallelStrategy(
    lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]),
    data_parallel_size=ranks,
    tensor_parallel_size=1,
)
fabric = lightning.Fabric(strategy=strategy, devices=int(os.environ["LOCAL_WORLD_SIZE"]))
fabric.launch()
model = fabric.setup_module(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
state = {"model": model, "optimizer": optimizer, "step": 0}
if (folder / "last.ckpt").exists():
    fabric.load(folder / "last.ckpt", state)
fabric.print(f"going on from step {state['step']}")

while state["step"] < steps:
    fabric.backward(model(torch.randn(4, 8, device=fabric.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    if state["step"] % 5 == 0:
        fabric.save(folder / "last.ckpt", state)
fabric.strategy.wait_for_checkpoint()
sk.export(model, folder / "final.pt", overwrite=True)  # The final weights, for `torch.load`.
