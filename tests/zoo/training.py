"""A small training run, which each kind of case fills with its own objects."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import implicit_replication

BATCH = 12


def cases(names, quick):
    """The names as pytest's parameters, of which CI runs those in `quick`."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.quick] * (name in quick)) for name in names]


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class Training:
    """The test case `name`. With a mesh, it is under FSDP2, and the ranks share each batch."""

    width = 6

    def __init__(self, name, seed, mesh=None, dtype=torch.float32):
        self.name = name
        self.dtype = dtype
        seed_everything(seed)
        self.model = self.make_model().to(dtype)
        self.mesh = mesh
        if mesh is not None:
            self.shard()
        self.optimizer = self.make_optimizer()
        self.state = {"model": self.model, "optim": self.optimizer}

    def shard(self):
        fully_shard(self.model, mesh=self.mesh)

    def make_model(self):
        """One weight is square, and neither 3 nor 4 ranks share the last layer evenly."""
        return nn.Sequential(
            nn.Linear(self.width, 12),
            nn.Tanh(),
            nn.Linear(12, 12, bias=False),
            nn.Tanh(),
            nn.Linear(12, 7),
        )

    def make_optimizer(self):
        raise NotImplementedError

    def groups(self):
        """The matrices and the vectors, so that the optimizer's order is not the model's."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return [{"params": [p for p in trained if p.dim() == dim]} for dim in (2, 1)]

    def step(self, number):
        seed_everything(1000 + number)
        batch = torch.randn(BATCH, self.width, dtype=self.dtype)
        self.inputs = self.share(batch)
        # Many optimizers keep plain tensors beside a sharded parameter.
        with implicit_replication():
            self.update()

    def share(self, batch):
        return batch.chunk(dist.get_world_size())[dist.get_rank()]

    def loss(self):
        return (self.model(self.inputs) - self.inputs[:, :1].sin()).square().mean()

    @torch.enable_grad()
    def backward(self, **options):
        self.model.zero_grad()
        loss = self.loss()
        loss.backward(**options)
        return loss

    def update(self):
        self.backward()
        self.optimizer.step()
