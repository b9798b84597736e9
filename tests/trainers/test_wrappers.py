"""The frameworks' wrappers around models, optimizers and schedulers leave no trace."""

import accelerate
import lightning
import pytest
import torch
from checks import assert_same, counting, mlp
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.core.optimizer import LightningOptimizer

import shardkeep as sk


def bare(model, optimizer, scheduler):
    return model, optimizer, scheduler


def with_fabric(model, optimizer, scheduler):
    return *lightning.Fabric(accelerator="cpu").setup(model, optimizer), scheduler


def with_lightning(model, optimizer, scheduler):
    return model, LightningOptimizer(optimizer), scheduler


def with_accelerate(*parts):
    return accelerate.Accelerator(cpu=True).prepare(*parts)


def make(wrap, seed):
    """The wrapped state, and the objects within it."""
    model = mlp(seed)
    optimizer = torch.optim.AdamW(model.parameters())
    parts = model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return dict(zip(("model", "optim", "rates"), wrap(*parts), strict=True)), parts


def step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(counting(4, 5)).sum().backward()
    optimizer.step()
    scheduler.step()


@pytest.mark.parametrize("wrap", [with_fabric, with_lightning, with_accelerate])
def test_wrapped_and_bare_objects_load_each_other(tmp_path, wrap):
    for saving, loading in (wrap, bare), (bare, wrap):
        (saved, theirs), (state, ours) = make(saving, 0), make(loading, 1)
        step(*theirs)
        sk.async_save(saved, tmp_path / "saved", overwrite=True, deferred=True).result()
        sk.load(state, tmp_path / "saved")
        for parts in ours, theirs:
            step(*parts)
        assert_same([part.state_dict() for part in ours], [part.state_dict() for part in theirs])


def test_lightnings_attribute_dict(tmp_path):
    sk.save(AttributeDict(model=mlp(0), options=AttributeDict(rate=0.1), step=3), tmp_path)
    sk.load(state := AttributeDict(model=mlp(1), options=None, step=0), tmp_path)
    assert (state.step, state.options.rate) == (3, 0.1)
    assert_same(state.model.state_dict(), mlp(0).state_dict())
