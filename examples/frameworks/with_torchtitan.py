"""Trains a small model with torchtitan's components.

Run this command again with more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 with_torchtitan.py runs/example 10
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

from shardkeep.torchtitan import CheckpointManager


class Progress:
    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


folder, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), mesh=mesh)
optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
optimizers = optimizers.build(model_parts=[model])
schedulers = LRSchedulersContainer.Config().build(optimizers=optimizers, training_steps=1000)
manager = CheckpointManager.Config(interval=5, keep_latest_k=2).build(
    model_parts=[model],
    optimizers=optimizers,
    lr_schedulers=schedulers,
    ema=None,
    extra_states={"train_state": (progress := Progress())},
    sd_adapter=None,
    base_folder=folder,
)
manager.load()
print(f"going on from step {progress.step}")

while progress.step < steps:
    model(torch.randn(4, 8, device=device)).square().mean().backward()
    optimizers.step()
    schedulers.step()
    optimizers.zero_grad()
    progress.step += 1
    manager.save(progress.step)
manager.close()
dist.destroy_process_group()
