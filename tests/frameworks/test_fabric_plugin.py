"""shardkeep.fabric, with the real Fabric."""

import threading

import lightning
import pytest
import torch
from checks import assert_same, mlp
from fsdp_on_cpus import fsdp_on_cpus
from lightning.fabric import strategies
from migration import (
    DEVICE,
    adamw,
    assert_moves_and_survives,
    decaying,
    during_save,
    loss_of,
    mean_over_ranks,
    share_of,
    world_size,
)
from ranks import on_ranks
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
import shardkeep.fabric


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


def start(name="SingleDeviceStrategy", stock=False, seed=0, **arguments):
    if name == "ModelParallelStrategy":
        arguments = {"parallelize_fn": shard, "data_parallel_size": world_size()}
        arguments["tensor_parallel_size"] = 1
    if name == "SingleDeviceStrategy":
        arguments["device"] = torch.device(DEVICE, 0) if DEVICE == "cuda" else DEVICE
    kind = getattr(strategies if stock else shardkeep.fabric, name)
    # Lightning refuses CPUs to its own FSDPStrategy, but not to a subclass.
    strategy = type(name, (kind,), {})(**arguments)
    if DEVICE == "cuda" and name != "SingleDeviceStrategy":
        strategy.parallel_devices = [
            torch.device("cuda", torch.cuda.current_device())
        ] * world_size()
    on_cpu = {} if DEVICE == "cuda" else {"accelerator": "cpu", "devices": world_size()}
    (fabric := lightning.Fabric(strategy=strategy, **on_cpu)).launch()
    model = fabric.setup_module(mlp(seed))
    optimizer = fabric.setup_optimizers(adamw(model))
    return fabric, {"model": model, "optimizer": optimizer, "step": 0}


def step(fabric, state):
    state["step"] += 1
    fabric.backward(loss := loss_of(state["model"](share_of(state["step"]))))
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return mean_over_ranks(loss)


@fsdp_on_cpus()
def train(root, stock, until, name, **arguments):
    """Keeps one checkpoint, under one name."""
    fabric, state = start(name, stock, torch.initial_seed(), **arguments)
    if torch.initial_seed():
        fabric.load(root / "last.ckpt", state)
    losses = {}
    for number in range(state["step"] + 1, until + 1):
        losses[number] = step(fabric, state)
        if number % 2 == 0:
            fabric.save(root / "last.ckpt", state)
    if not stock:
        fabric.strategy.wait_for_checkpoint()
    return losses


@pytest.mark.parametrize(
    "name",
    [
        "DDPStrategy",
        pytest.param("ModelParallelStrategy", marks=pytest.mark.quick),
        "FSDPStrategy",
    ],
)
def test_a_run_moves_and_survives(jobs, tmp_path, name):
    assert_moves_and_survives(jobs, tmp_path, train, name=name)


@pytest.mark.quick
def test_a_load_gives_what_the_stock_class_gives(tmp_path):
    def outcome(stock, path):
        fabric, state = start(stock=stock)
        step(fabric, state)
        state |= {"scheduler": decaying(state["optimizer"]), "notes": {"best": torch.ones(2)}}
        fabric.save(path, state)
        whole = fabric.load(path)
        part = {"model": (fresh := start(seed=1)[1])["model"], "notes": {"old": 1}, "new": 5}
        with pytest.raises(KeyError, match="new"):
            fabric.load(path, part)
        rest = fabric.load(path, part, strict=False)
        return whole, rest, fresh["model"].state_dict(), part["notes"], part["new"]

    assert_same(outcome(False, tmp_path / "a.ckpt"), outcome(True, tmp_path / "b.ckpt"))
    assert (tmp_path / "a.ckpt/index.pb").exists()


def test_weights_alone_are_a_stock_file_even_in_the_place_of_a_checkpoint(tmp_path):
    fabric, state = start()
    fabric.save(tmp_path / "model.pt", state)
    step(fabric, state)
    fabric.save(tmp_path / "model.pt", {"model": state["model"]})
    assert_same(torch.load(tmp_path / "model.pt")["model"], state["model"].state_dict())
    fabric.save(tmp_path / "model.pt", state)
    fabric.strategy.wait_for_checkpoint()
    assert sk.read(tmp_path / "model.pt")["step"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_save_returns_before_its_commit_and_goes_to_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (fabric, state), returned, seen = start(), threading.Event(), []
    with during_save(1, lambda: seen.append(returned.wait(20))):
        fabric.save("~/last.ckpt", state)
    assert not (tmp_path / "last.ckpt").exists()
    returned.set()
    assert (fabric.load("~/last.ckpt")["step"], seen) == (0, [True])
    assert (tmp_path / "last.ckpt/index.pb").exists()


@on_ranks(2)
def test_a_sharded_save_takes_the_plain_tensors_of_rank_0_and_spares_other_files(tmp_path):
    fabric, state = start("ModelParallelStrategy")
    (tmp_path / "log.txt").touch()
    fabric.save(tmp_path, state | {"losses": torch.ones(1 + fabric.global_rank)})
    assert fabric.load(tmp_path, state)["losses"].tolist() == [1]
    step(fabric, state)
    fabric.save(tmp_path, {"model": state["model"]})
    assert {"log.txt", "index.pb"} & {path.name for path in tmp_path.iterdir()} == {"log.txt"}
