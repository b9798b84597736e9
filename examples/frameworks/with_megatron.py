"""Trains a small model with Megatron-Core's tensor parallelism.

Run this command again with more steps, on any number of ranks:

torchrun --standalone --nproc-per-node 2 with_megatron.py runs/example 10
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, dist_checkpointing, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear

from shardkeep.megatron import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy

run, steps = Path(sys.argv[1]), int(sys.argv[2])
device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
parallel_state.initialize_model_parallel(dist.get_world_size())
config = ModelParallelConfig(dist.get_world_size(), use_cpu_initialization=True)
layer = ColumnParallelLinear(8, 24, config=config, init_method=torch.nn.init.normal_).to(device)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
groups = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}

done = 0
# Megatron writes metadata.json when it finalizes a save.
if finished := sorted(run.glob("iter_*/metadata.json")):
    wanted = {"model": layer.sharded_state_dict(metadata=groups)}
    loaded = dist_checkpointing.load(wanted, finished[-1].parent, TorchDistLoadShardedStrategy())
    layer.load_state_dict(loaded["model"])
    done = loaded["step"]
print(f"going on from step {done}")

request = None
for step in range(done + 1, steps + 1):
    layer(torch.ones(4, 1, 8, device=device))[0].square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        if request:
            request.execute_sync()
        (folder := run / f"iter_{step:07}").mkdir(parents=True, exist_ok=True)
        state = {"model": layer.sharded_state_dict(metadata=groups), "step": step}
        strategy = TorchDistSaveShardedStrategy()
        request = dist_checkpointing.save(state, str(folder), strategy, async_sharded_save=True)
if request:
    request.execute_sync()
dist.destroy_process_group()
