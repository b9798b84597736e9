"""Folders of Lightning's Trainer and ModelCheckpoint. They hold no generators."""

import lightning
import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, mlp, warns_on_rank_0
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import on_ranks
from runs import EveryRun, Run, cut_short, listed, plain
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.net = mlp(seed)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", abs(self.current_epoch - 1) + 0.12)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ShardedModule(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def fresh(kind=Module):
    model = kind(seed=9)
    model.configure_model()
    [optimizer], [config] = model.configure_optimizers()
    return {"model": model, "optimizer": optimizer, "scheduler": config["scheduler"]}


def fit(root, checkpoint=None, *, module=None, epochs=3, ckpt_path=None, **options):
    """Trains for four steps an epoch. Returns a Run with the first file saved at each step."""
    run, module = Run(root, fresh), module or Module(seed=0)

    class Trainer(lightning.Trainer):
        def save_checkpoint(self, filepath, *args, **kwargs):
            super().save_checkpoint(filepath, *args, **kwargs)
            state = {"model": module, "optimizer": self.optimizers[0]}
            state["scheduler"] = self.lr_scheduler_configs[0].scheduler
            if self.global_step not in run.names:
                run.record(self.global_step, filepath, state)

    trainer = Trainer(
        default_root_dir=root,
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=checkpoint,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    data = torch.utils.data.DataLoader(counting(8 * trainer.world_size, 5).sin(), batch_size=2)
    trainer.fit(module, data, data, ckpt_path=ckpt_path)
    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("lightning"), ModelCheckpoint(save_top_k=-1))


class TestRun(EveryRun):
    counter_file = ""


@pytest.mark.parametrize("inner", ["", "lightning_logs", "lightning_logs/version_0"])
def test_the_defaults_resume(tmp_path, inner):
    run = fit(tmp_path)
    assert run.names[12] == "lightning_logs/version_0/checkpoints/epoch=2-step=12.ckpt"
    assert run.assert_resumes(12, root=tmp_path / inner).epoch == 2


def test_a_run_without_a_logger_resumes(tmp_path):
    run = fit(tmp_path, logger=False)
    assert run.names[12] == "checkpoints/epoch=2-step=12.ckpt"
    run.assert_resumes(12)


def test_one_file_resumes_as_from_run(run, tmp_path):
    run.assert_resumes(8, root=tmp_path / "new", from_run=run.path(8))


def test_generators_that_were_never_saved_are_an_error(run):
    run.assert_refused("rng", state=fresh() | {"rng": sk.RngState()})


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_and_its_twin_are_no_conflict(tmp_path, save_last):
    run = fit(tmp_path, ModelCheckpoint(save_last=save_last, save_top_k=-1))
    run.assert_resumes(12, paths=[run.path(12), run.path(12).with_name("last.ckpt")])
    run.assert_resumes(8, step=8)


def test_last_is_newer_than_the_best(tmp_path):
    best = ModelCheckpoint(monitor="val_loss")
    run = fit(tmp_path, [best, ModelCheckpoint(save_last=True, save_top_k=0)])
    assert (run.path(8).name, run.path(12).name) == ("epoch=1-step=8.ckpt", "last.ckpt")
    run.assert_resumes(12)

    cut_short(run.path(12))
    run.assert_refused("last.ckpt", "epoch=1-step=8.ckpt")


def test_last_is_older_than_the_newest(tmp_path):
    best = ModelCheckpoint(monitor="val_loss", save_last=True, filename="best")
    run = fit(tmp_path, [best, ModelCheckpoint()])
    assert torch.load(best.last_model_path)["global_step"] == 8
    run.assert_resumes(12)


@pytest.mark.parametrize(
    ("filename", "name"),
    [
        ("{epoch}-{step}-{val_loss:.2f}", "epoch=2-step=12-val_loss=1.12.ckpt"),
        ("{epoch:02d}-{val_loss:.2f}", "epoch=02-val_loss=1.12.ckpt"),
        ("{val_loss:.2f}", "val_loss=1.12-v1.ckpt"),
    ],
)
def test_a_metric_in_the_name_does_not_decide(tmp_path, filename, name):
    run = fit(tmp_path, ModelCheckpoint(monitor="val_loss", filename=filename, save_top_k=3))
    assert run.path(12).name == name
    run.assert_resumes(12)
    assert listed(tmp_path) == list(run.names.items())


@pytest.mark.parametrize("save_last", [False, True])
def test_a_second_fit_wins_a_tie(tmp_path, save_last):
    for seed in 0, 1:
        checkpoint = ModelCheckpoint(tmp_path / "checkpoints", save_last=save_last)
        run = fit(tmp_path, checkpoint, module=Module(seed))
    assert run.path(12).name == "epoch=2-step=12-v1.ckpt"
    run.assert_resumes(12, paths=[run.path(12), run.path(12).with_name("last-v1.ckpt")])


def test_a_resumed_fit_goes_on_in_the_next_version(tmp_path):
    first = fit(tmp_path, epochs=2)
    second = fit(tmp_path, ckpt_path=first.path(8))
    assert second.names[12].startswith("lightning_logs/version_1/")
    fit(tmp_path, enable_checkpointing=False)
    assert (tmp_path / "lightning_logs/version_2").is_dir()

    second.assert_resumes(12)
    first.assert_resumes(8, step=8)
    first.assert_resumes(8, root=tmp_path / "lightning_logs/version_0")
    assert listed(tmp_path) == [(8, first.names[8]), (12, second.names[12])]


def test_weights_only_resume_the_model_and_no_more(tmp_path):
    run = fit(tmp_path, ModelCheckpoint(save_weights_only=True))
    run.assert_resumes(12, state={"model": Module(seed=9)})
    run.assert_refused("optimizer")


def fit_sharded(root):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    checkpoint = ModelCheckpoint(save_top_k=-1)
    run = fit(root, checkpoint, module=ShardedModule(seed=0), devices=2, strategy=strategy)
    assert (run.path(12) / "meta.pt").is_file()
    return run


@on_ranks(2)
def test_a_sharded_folder_resumes(tmp_path):
    run = fit_sharded(tmp_path)
    run.assert_resumes(12, state=fresh(ShardedModule))
    run.assert_resumes(8, step=8)


@on_ranks(2)
def test_meta_is_a_part_of_a_sharded_folder(tmp_path):
    run = fit_sharded(tmp_path / "run")
    sk.convert(run.path(12), tmp_path / "native")
    for path in run.path(12), tmp_path / "native":
        tree = sk.read(path)
        assert_same(tree["state_dict"], run.states[12]["model"])
        assert_same(plain(tree["meta"]), plain(torch.load(run.path(12) / "meta.pt")))


@on_ranks(2)
def test_a_sharded_folder_without_meta_is_passed_over(tmp_path):
    run = fit_sharded(tmp_path)
    dist.barrier()
    if dist.get_rank() == 0:
        (run.path(12) / "meta.pt").unlink()
    dist.barrier()
    with warns_on_rank_0("its save is unfinished"):
        run.assert_resumes(8)
