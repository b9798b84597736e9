"""A user's program, in a clean environment: `job.py save PATH` or `job.py load PATH`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

import shardkeep as sk


def make(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(5, 7)
    if "RANK" in os.environ:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    # The FSDP2 of torch 2.5 has no forward pass on CPUs.
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * seed
    optimizer.step()
    return {"model": model, "optim": optimizer}


if "RANK" in os.environ:
    dist.init_process_group("gloo")
if sys.argv[1] == "save":
    sk.async_save(make(1), sys.argv[2], overwrite=True).result()
else:
    sk.load(state := make(2), sys.argv[2], mode="exchange")
    sk.export({"model": state["model"]}, "exported.pt", overwrite=True)
    got, wanted = sk.gather(state), sk.gather(make(1))
    if got is not None:
        for part in (lambda s: s["model"]), (lambda s: s["optim"]["state"]):
            torch.testing.assert_close(part(got), part(wanted))
        exported = torch.load("exported.pt", weights_only=True)["model"]
        torch.testing.assert_close(dict(exported), dict(wanted["model"]))
        print("loaded")
if "RANK" in os.environ:
    dist.destroy_process_group()
