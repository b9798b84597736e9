"""shardkeep.lightning, with Lightning's real Trainer and ModelCheckpoint."""

import argparse
import functools
import shutil
import threading

import fsspec
import lightning
import pytest
import torch
from checks import assert_same, mlp
from fsdp_on_cpus import fsdp_on_cpus
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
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
import shardkeep.lightning


class Module(lightning.LightningModule):
    def __init__(self, seed=0, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = mlp(seed), {}

    def configure_model(self):
        if self._trainer and isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, _):
        step = self.global_step + 1
        loss = loss_of(self.net(share_of(step)))
        self.losses[step] = mean_over_ranks(loss)
        self.log("distance", abs(step - 4.5), batch_size=1)
        return loss

    def configure_optimizers(self):
        optimizer = adamw(self)
        return [optimizer], [{"scheduler": decaying(optimizer), "interval": "step"}]


def strategy_of(name, stock=False, **arguments):
    if name == "SingleDeviceStrategy":
        arguments["device"] = torch.device(DEVICE, 0) if DEVICE == "cuda" else DEVICE
    if name == "ModelParallelStrategy":
        arguments |= {"data_parallel_size": world_size(), "tensor_parallel_size": 1}
    kind = getattr(strategies if stock else shardkeep.lightning, name)
    # Lightning refuses CPUs to its own FSDPStrategy, but not to a subclass.
    strategy = type(name, (kind,), {})(**arguments)
    if DEVICE == "cuda" and name != "SingleDeviceStrategy":
        strategy.parallel_devices = [
            torch.device("cuda", torch.cuda.current_device())
        ] * world_size()
    return strategy


def fit(strategy, module, until, callbacks, **arguments):
    """An epoch has two steps."""
    trainer = lightning.Trainer(
        strategy=strategy,
        max_steps=until,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **({} if DEVICE == "cuda" else {"accelerator": "cpu", "devices": world_size()}),
    )
    trainer.fit(module, [0, 1], **arguments)
    return trainer


@fsdp_on_cpus()
def train(root, stock, until, name, last=True, **arguments):
    module = Module(torch.initial_seed())
    saver = ModelCheckpoint(root, save_last=last, every_n_train_steps=2)
    fit(strategy_of(name, stock, **arguments), module, until, saver, ckpt_path="last")
    return module.losses


def alone(stock=False):
    return strategy_of("SingleDeviceStrategy", stock)


def names(root):
    return sorted(path.name for path in root.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"name": "DDPStrategy"},
        {"name": "DDPStrategy", "last": "link"},
        pytest.param({"name": "ModelParallelStrategy"}, marks=pytest.mark.quick),
        {"name": "ModelParallelStrategy", "save_distributed_checkpoint": False},
        {"name": "FSDPStrategy", "state_dict_type": "sharded"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_run_moves_and_survives(jobs, tmp_path, options):
    assert_moves_and_survives(jobs, tmp_path, train, **options)


@pytest.mark.quick
@pytest.mark.parametrize("last", [True, "link"])
def test_training_goes_on_during_a_save_and_the_last_checkpoint_stays(tmp_path, last):
    went_on, seen = threading.Event(), []

    class Watcher(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                seen.extend(name for name in names(tmp_path) if name[0] != ".")
                seen.append(sk.read(tmp_path / "last.ckpt", ["global_step"]))
                went_on.set()

    # With a copy, the first `last.ckpt` is a save of its own.
    with during_save(4 if last is True else 3, lambda: seen.append(went_on.wait(20))):
        fit(alone(), Module(), 8, [ModelCheckpoint(tmp_path, save_last=last), Watcher()])
    assert seen == ["epoch=1-step=4.ckpt", "last.ckpt", {"global_step": 4}, True]
    assert names(tmp_path) == ["epoch=3-step=8.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    "options",
    [
        {"save_last": True, "monitor": "distance", "save_top_k": 2},
        {"save_last": "link", "save_top_k": -1},
        {"save_last": True, "save_top_k": 0},
        {"filename": "best", "monitor": "distance", "save_top_k": 3, "every_n_train_steps": 1},
        {"save_weights_only": True},
    ],
    ids=str,
)
def test_the_files_and_the_final_models_are_those_of_the_stock_class(tmp_path, options):
    def outcome(stock, root):
        saver = ModelCheckpoint(root, **options)
        fit(alone(stock), Module(), 10, saver)
        finals = filter(None, [saver.best_model_path, saver.last_model_path])
        steps = {name: sk.read(root / name, ["global_step"]) for name in names(root)}
        return steps, [Module.load_from_checkpoint(path).state_dict() for path in finals]

    assert_same(outcome(False, tmp_path / "a"), outcome(True, tmp_path / "b"))


def test_hooks_and_hyperparameters_get_back_what_they_gave(tmp_path):
    class Hooked(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["spare"] = checkpoint["state_dict"].pop("net.0.bias")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.0.bias"] = checkpoint["spare"]
            checkpoint["optimizer_states"][0]["param_groups"][0]["weight_decay"] = 0.5
            self.extra = checkpoint["hyper_parameters"]["extra"]

    extra = [argparse.Namespace(a=1), torch.nn.ReLU(), functools.partial(max, 1)]
    saver = ModelCheckpoint(tmp_path, save_top_k=-1)
    fit(alone(), whole := Hooked(0, extra), 4, saver)
    resume = functools.partial(fit, until=3, callbacks=[], ckpt_path=tmp_path / names(tmp_path)[0])
    with pytest.raises(sk.Error, match="pickle"):
        resume(alone(), Hooked(1))
    trainer = resume(alone(), resumed := Hooked(1), weights_only=False)
    assert resumed.losses == {3: whole.losses[3]}
    assert list(map(type, resumed.extra)) == list(map(type, extra))
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.5


def test_a_programs_own_save_is_a_stock_file_unless_it_asks(tmp_path):
    trainer = fit(alone(), module := Module(), 2, ModelCheckpoint(tmp_path))
    with trainer.strategy.in_background():
        trainer.save_checkpoint(tmp_path / "mine.ckpt")
    trainer.strategy.wait_for_checkpoint()
    sk.convert(tmp_path / "mine.ckpt", tmp_path / "converted.ckpt", format="torch")
    trainer.save_checkpoint(tmp_path / "mine.ckpt")
    for name in "converted.ckpt", "mine.ckpt":
        loaded = Module.load_from_checkpoint(tmp_path / name, map_location="cpu")
        assert_same(loaded.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("before", "after"),
    [("DDPStrategy", "ModelParallelStrategy"), ("ModelParallelStrategy", "DDPStrategy")],
)
@on_ranks(2)
def test_one_strategy_goes_on_from_another(tmp_path, before, after):
    fit(strategy_of(before), whole := Module(0), 6, ModelCheckpoint(tmp_path, save_top_k=-1))
    first, saver = tmp_path / "epoch=0-step=2.ckpt", ModelCheckpoint(tmp_path, save_top_k=0)
    fit(strategy_of(after), resumed := Module(1), 6, saver, ckpt_path=first)
    assert resumed.losses == pytest.approx({n: whole.losses[n] for n in range(3, 7)}, rel=1e-5)


def test_the_link_leads_to_a_checkpoint_whenever_one_is_removed(tmp_path, monkeypatch):
    remove, seen = shutil.rmtree, []

    def spy(path, **options):
        if path.exists():
            seen.append((tmp_path / "last.ckpt").exists())
        remove(path, **options)

    monkeypatch.setattr(shutil, "rmtree", spy)
    fit(alone(), Module(), 8, ModelCheckpoint(tmp_path, save_last="link"))
    assert seen == [True] * 4


class Unsynced(Module):
    def training_step(self, batch):
        self.log("own", float(self.global_rank), batch_size=1)
        return super().training_step(batch)


@on_ranks(2)
def test_the_ranks_may_have_other_names_for_a_checkpoint(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{own}")
    fit(strategy_of("ModelParallelStrategy"), Unsynced(), 2, saver)
    strategy, path = strategy_of("ModelParallelStrategy"), saver.best_model_path
    fit(strategy, resumed := Unsynced(), 3, [], ckpt_path=path)
    assert list(resumed.losses) == [3]


def test_a_run_under_a_url_rotates_and_resumes(tmp_path):
    def losses(seed, until, **arguments):
        saver = ModelCheckpoint(f"memory://{tmp_path.name}", save_last=True)
        fit(alone(), module := Module(seed), until, saver, **arguments)
        return module.losses

    whole = losses(0, 4)
    kept = fsspec.filesystem("memory").ls(tmp_path.name, detail=False)
    assert sorted(name.rpartition("/")[2] for name in kept) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    fit(alone(), wanted := Module(0), 6, [])
    resumed = losses(1, 6, ckpt_path=f"memory://{tmp_path.name}/last.ckpt")
    assert whole | resumed == wanted.losses


class Twins(Module):
    """Has two parameter groups with equal settings, and tied weights."""

    def __init__(self, seed):
        super().__init__(seed)
        self.net.extend([torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)])
        self.net[4].weight = self.net[3].weight

    def configure_optimizers(self):
        (optimizer := adamw(self)).param_groups[0]["weight_decay"] = 0.01
        return optimizer


@pytest.mark.parametrize(
    "options",
    [
        {"name": "FSDPStrategy"},
        {"name": "ModelParallelStrategy", "save_distributed_checkpoint": False},
    ],
    ids=lambda options: options["name"],
)
@on_ranks(2)
def test_a_sharded_run_goes_on_from_its_final_file(tmp_path, options):
    def run(seed, until, root):
        saver = ModelCheckpoint(root, save_last=True)
        with fsdp_on_cpus():
            fit(strategy_of(**options), module := Twins(seed), until, saver, ckpt_path="last")
        return module.losses

    first = run(0, 4, tmp_path / "a")
    assert (tmp_path / "a/last.ckpt").is_file()
    assert first | run(1, 8, tmp_path / "a") == pytest.approx(run(0, 8, tmp_path / "b"), rel=1e-5)
