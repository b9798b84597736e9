"""shardkeep.torchtitan, with torchtitan's real containers and retention."""

import contextlib
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same, mlp
from migration import (
    DEVICE,
    STEPS,
    assert_moves_and_survives,
    assert_outlives_a_node,
    loss_of,
    mean_over_ranks,
    share_of,
    with_tier,
)
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components import checkpointer
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

import shardkeep.torchtitan


class TrainState:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def sharded_model(seed):
    return fully_shard(mlp(seed), mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))


def train(root, stock, until, model=None, finish=False, **settings):
    model, progress = model or sharded_model(torch.initial_seed()), TrainState()
    configs = [AdamW.Config(pattern="bias", weight_decay=0.0), AdamW.Config(pattern=".*", lr=0.03)]
    optimizer = OptimizersContainer.Config(optimizers=configs).build(model_parts=[model])
    schedule = LRSchedulersContainer.Config(warmup_steps=2)
    scheduler = schedule.build(optimizers=optimizer, training_steps=STEPS)
    kind = (checkpointer if stock else shardkeep.torchtitan).CheckpointManager
    manager = kind.Config(**{"interval": 2, "keep_latest_k": 2} | settings).build(
        model_parts=[model],
        optimizers=optimizer,
        lr_schedulers=scheduler,
        ema=None,
        extra_states={"train_state": progress},
        sd_adapter=None,
        base_folder=str(root),
    )
    assert type(manager) is kind
    losses = {}
    with contextlib.closing(manager):
        manager.load(settings.get("load_step", -1))
        while progress.step < until:
            progress.step += 1
            (loss := loss_of(model(share_of(progress.step)))).backward()
            manager.maybe_wait_for_staging()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses[progress.step] = mean_over_ranks(loss)
            manager.save(progress.step, last_step=finish and progress.step == until)
    dist.barrier()
    return losses


@pytest.mark.quick
def test_a_run_moves_and_survives(jobs, tmp_path):
    assert_moves_and_survives(jobs, tmp_path, train)


def test_the_local_tier_saves_the_steps_between_checkpoints(jobs, tmp_path):
    assert_outlives_a_node(jobs, tmp_path, train, interval=4, finish=True)


@on_ranks(2)
def test_a_closed_manager_leaves_the_tier_to_the_next(tmp_path):
    managers, close = [], shardkeep.torchtitan.CheckpointManager.close
    with (
        mock.patch.dict(os.environ, SHARDKEEP_LOCAL=str(tmp_path / f"node-{dist.get_rank()}")),
        mock.patch.object(
            shardkeep.torchtitan.CheckpointManager,
            "close",
            lambda one: (managers.append(one), close(one)),
        ),
    ):
        train(tmp_path / "run", False, 7, interval=4)
        assert min(train(tmp_path / "run", False, STEPS, finish=True, interval=4)) == 8
    assert not list(tmp_path.glob("node-*/*"))


def train_and_be_warned(*arguments, **settings):
    warned = pytest.warns(UserWarning, match="the local tier is not used")
    with warned if dist.get_rank() == 0 else contextlib.nullcontext():
        return train(*arguments, **settings)


def test_deleting_a_checkpoint_rolls_the_local_tier_back_too(jobs, tmp_path):
    root, options = tmp_path / "run", {"interval": 3, "async_mode": "disabled"}
    with pytest.raises((EOFError, AssertionError, ConnectionError)):
        jobs(2).run(with_tier, train, root, 8, options, [0, 1], True)
    assert list(tmp_path.glob("node-0/*/step-000000008-*/index.pb"))
    shutil.rmtree(root / "checkpoint/step-6")
    losses = jobs(2).run(with_tier, train_and_be_warned, root, STEPS, options, [0, 1], False)[0]
    assert min(losses) == 4


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
@on_ranks(2)
def test_each_mode_keeps_the_latest_and_rolls_back(tmp_path, mode):
    whole = train(tmp_path, False, 10, async_mode=mode, keep_latest_k=3)
    kept = {path.parent.name for path in tmp_path.glob("checkpoint/*/index.pb")}
    assert kept == {path.name for path in tmp_path.glob("checkpoint/*")}
    assert kept == {"step-6", "step-8", "step-10"}
    again = train(tmp_path, False, 10, sharded_model(7), load_step=6, load_only=True)
    assert again == {step: whole[step] for step in range(7, 11)}


@on_ranks(2)
def test_the_final_weights_open_in_stock_dcp(tmp_path):
    train(tmp_path, False, 3, model := sharded_model(0), finish=True)
    dcp.load(weights := sharded_model(1).state_dict(), checkpoint_id=tmp_path / "checkpoint/step-3")
    assert_same(weights, model.state_dict())


@on_ranks(2)
def test_a_new_run_starts_from_the_weights_of_a_checkpoint(tmp_path):
    train(tmp_path / "a", False, 2, model := sharded_model(0))
    initial = str(tmp_path / "a/checkpoint/step-2")
    train(tmp_path / "b", False, 0, loaded := sharded_model(1), initial_load_path=initial)
    assert_same(loaded.state_dict(), model.state_dict())
