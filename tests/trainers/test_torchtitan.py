"""Dump folders of torchtitan, and its CheckpointManager on shardkeep.compat."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, mlp
from ranks import on_ranks
from runs import EveryRun, Run, plain, snapshot
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

import shardkeep as sk
import shardkeep.compat


class TrainState:
    """What torchtitan's training engine saves of itself."""

    def __init__(self):
        self.step = self.ntokens_seen = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def fresh(seed=1):
    model = mlp(seed)
    if dist.get_world_size() > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    configs = [AdamW.Config(pattern="bias", weight_decay=0.0), AdamW.Config(pattern=".*", lr=0.1)]
    optimizer = OptimizersContainer.Config(optimizers=configs).build(model_parts=[model])
    schedule = LRSchedulersContainer.Config(warmup_steps=2)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": schedule.build(optimizers=optimizer, training_steps=30),
        "train_state": TrainState(),
    }


def manager_of(root, state, **config):
    manager = CheckpointManager.Config(interval=4, **config).build(
        model_parts=[state["model"]],
        optimizers=state["optimizer"],
        lr_schedulers=state["scheduler"],
        ema=None,
        extra_states={"train_state": state["train_state"]},
        sd_adapter=None,
        base_folder=str(root),
    )
    return contextlib.closing(manager)


def take_step(state):
    state["model"](counting(4, 5).sin()).square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()
    state["optimizer"].zero_grad()
    state["train_state"].step += 1
    state["train_state"].ntokens_seen += 20


def train(root, until=12, *, seed=0, finish=False, **config):
    """One job, which goes on from whatever its manager finds."""
    run, state = Run(root, fresh), fresh(seed)
    with manager_of(root, state, **config) as manager:
        manager.load()
        for step in range(state["train_state"].step + 1, until + 1):
            take_step(state)
            if manager.save(step, last_step=finish and step == until):
                run.record(step, root / f"checkpoint/step-{step}", state)
    dist.barrier()
    return run


def on_compat():
    return mock.patch("torchtitan.components.checkpointer.dcp.dcp", shardkeep.compat)


def folders(root):
    return {path.name for path in (root / "checkpoint").iterdir()}


@pytest.fixture(scope="module", autouse=True)
def _process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("torchtitan"))


class TestRun(EveryRun):
    counter_file = ".metadata"


def test_training_goes_on_as_it_does_after_the_managers_own_load(run):
    ours, theirs = fresh(), fresh()
    run.assert_resumes(12, state=ours)
    with manager_of(run.root, theirs) as manager:
        assert manager.load()
    for state in ours, theirs, ours, theirs:
        take_step(state)
    assert_same(snapshot(ours), snapshot(theirs))


def test_a_save_that_was_killed_is_passed_over(run):
    (run.path(12) / ".metadata").unlink()
    run.assert_resumes(8)


def test_generators_that_were_never_saved_are_an_error(run):
    run.assert_refused("rng", state=fresh() | {"rng": sk.RngState()})


def test_the_last_step_has_only_the_model(tmp_path):
    run = train(tmp_path, finish=True)
    run.assert_resumes(12, state={"model": mlp(1)})
    run.assert_refused("optimizer")
    run.assert_resumes(8, step=8)


@on_ranks(2)
def test_a_sharded_run_resumes(tmp_path):
    run = train(tmp_path)
    run.assert_resumes(12)
    run.assert_resumes(8, state={"model": mlp(1)}, step=8)


def save_containers(path):
    take_step(state := fresh(0))
    sk.save(state, path / "saved")
    saved = snapshot(state)
    take_step(state)
    torch.save([saved, snapshot(state)["model"]], path / f"{dist.get_rank()}.pt")


def test_the_containers_of_optimizers_and_schedulers_go_to_other_ranks(jobs, tmp_path):
    jobs(2).run(save_containers, tmp_path)
    sk.load(state := fresh(), tmp_path / "saved")
    saved, stepped = torch.load(tmp_path / "0.pt")
    assert_same(snapshot(state), saved)
    take_step(state)
    # The fused step rounds a shard in another way than a whole tensor.
    torch.testing.assert_close(snapshot(state)["model"], stepped)


def assert_keeps_and_restarts(root, async_mode):
    wanted = train(root / "stock", 20)
    root, config = root / "compat", {"keep_latest_k": 3, "async_mode": async_mode}
    with on_compat():
        train(root, 16, **config)
        assert folders(root) == {"step-8", "step-12", "step-16"}
        restarted = train(root, 20, seed=1, **config)
    assert folders(root) == {"step-12", "step-16", "step-20"}
    assert list(restarted.states) == [20]
    assert_same(restarted.states[20], wanted.states[20])
    assert sk.verify(restarted.path(20)).has_checksums


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
def test_the_manager_on_compat_keeps_the_newest_and_restarts(tmp_path, async_mode):
    assert_keeps_and_restarts(tmp_path, async_mode)


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
@on_ranks(2)
def test_the_manager_on_compat_does_so_with_shards(tmp_path, async_mode):
    assert_keeps_and_restarts(tmp_path, async_mode)


def test_the_manager_on_compat_goes_on_from_a_stock_run(run, tmp_path):
    wanted = train(tmp_path / "stock", 20)
    with on_compat():
        assert list(train(run.root, 16, seed=1).states) == [16]
        restarted = train(run.root, 20, seed=2)
    assert list(restarted.states) == [20]
    assert_same(restarted.states[20], wanted.states[20])


def test_a_run_on_compat_resumes_under_the_checkpointer(tmp_path):
    with on_compat():
        run = train(tmp_path)
    run.assert_resumes(12)
    run.assert_resumes(8, step=8)


def test_stock_dcp_says_what_to_do_with_a_save_of_compat(tmp_path):
    with on_compat():
        run = train(tmp_path, 4)
    with pytest.raises(dcp.CheckpointException, match=r"shardkeep\.compat"):
        dcp.load({"0.bias": torch.zeros(6)}, checkpoint_id=run.path(4))

    state = fresh()
    before = plain(state["model"].state_dict())
    with (
        manager_of(tmp_path, state) as manager,
        pytest.raises(dcp.CheckpointException, match=r"shardkeep\.compat"),
    ):
        manager.load()
    assert_same(plain(state["model"].state_dict()), before)
