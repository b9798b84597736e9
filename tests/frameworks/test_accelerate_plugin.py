"""shardkeep.accelerate, with the real Accelerator."""

import threading

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import FullyShardedDataParallelPlugin, ProjectConfiguration
from checks import assert_same, mlp, warns_on_rank_0
from fsdp_on_cpus import fsdp_on_cpus
from migration import (
    DEVICE,
    adamw,
    assert_moves_and_survives,
    decaying,
    during_save,
    loss_of,
    mean_over_ranks,
    share_of,
)
from ranks import on_ranks

import shardkeep as sk
from shardkeep.accelerate import Accelerator


class Holder:
    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Training:
    def __init__(self, seed=0, kind=Accelerator, **arguments):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        arguments = {"step_scheduler_with_optimizer": False} | arguments
        self.accelerator = kind(cpu=DEVICE == "cpu", **arguments)
        optimizer = adamw(model := mlp(seed))
        prepared = self.accelerator.prepare(model, optimizer, decaying(optimizer))
        self.model, self.optimizer, self.scheduler = prepared
        self.accelerator.register_for_checkpointing(progress := Holder())
        self.progress = progress

    def step(self):
        self.progress.value += 1
        self.accelerator.backward(loss := loss_of(self.model(share_of(self.progress.value))))
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return mean_over_ranks(loss)


def project(root, limit=1):
    return ProjectConfiguration(str(root), automatic_checkpoint_naming=True, total_limit=limit)


@fsdp_on_cpus()
def train(root, stock, until, fsdp_version=None):
    arguments = {"project_config": project(root)}
    if fsdp_version:
        arguments["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=fsdp_version,
            state_dict_type="SHARDED_STATE_DICT",
            use_orig_params=True if fsdp_version == 1 else None,
        )
    seed = torch.initial_seed()
    training = Training(seed, accelerate.Accelerator if stock else Accelerator, **arguments)
    if seed:
        training.accelerator.load_state()
    losses = {}
    while training.progress.value < until:
        loss = training.step()
        losses[training.progress.value] = loss
        if training.progress.value % 2 == 0:
            training.accelerator.save_state()
    if not stock:
        training.accelerator.wait_for_checkpoint()
    return losses


@pytest.mark.quick
def test_a_run_under_ddp_moves_and_survives(jobs, tmp_path):
    assert_moves_and_survives(jobs, tmp_path, train)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_under_fsdp_moves_and_survives(jobs, tmp_path, version):
    assert_moves_and_survives(jobs, tmp_path, train, version == 2, fsdp_version=version)


@pytest.mark.quick
@pytest.mark.parametrize("everyone", [True, False])
@on_ranks(2)
def test_the_main_process_may_save_alone(tmp_path, everyone):
    saved = Training(0)
    saved.step()
    torch.manual_seed(dist.get_rank())
    if everyone or saved.accelerator.is_main_process:
        (saved.accelerator.save_state(tmp_path / "c") / "note.txt").write_text("mine")
    wanted = torch.rand(3), saved.step()
    saved.accelerator.wait_for_checkpoint()
    (loaded := Training(5)).accelerator.load_state(tmp_path / "c")
    assert torch.equal(torch.rand(3), wanted[0]) == (everyone or dist.get_rank() == 0)
    assert loaded.step() == wanted[1]
    assert (tmp_path / "c/note.txt").read_text() == "mine"


def test_the_limit_counts_finished_checkpoints_and_numbers_go_on(tmp_path):
    def save_twice(training):
        for _ in range(2):
            training.accelerator.save_state()
        training.accelerator.wait_for_checkpoint()
        return sorted(int(path.name[11:]) for path in (tmp_path / "checkpoints").iterdir())

    assert save_twice(Training(project_config=project(tmp_path, 3))) == [0, 1]
    (tmp_path / "checkpoints/checkpoint_2").mkdir()
    with pytest.raises(sk.ExistsError, match="load_state"):
        save_twice(training := Training(project_config=project(tmp_path, 3)))
    training.accelerator.load_state()
    assert save_twice(training) == [1, 2, 3]


def test_hooks_may_take_a_model_over(tmp_path):
    def save(models, weights, folder):
        torch.save(weights.pop(), f"{folder}/mine.pt")

    def load(models, folder):
        models.pop().load_state_dict(torch.load(f"{folder}/mine.pt"))

    (saved := Training(0)).step()
    saved.accelerator.register_save_state_pre_hook(save)
    saved.accelerator.save_state(tmp_path)
    saved.accelerator.wait_for_checkpoint()
    assert "model" not in sk.read(tmp_path)
    wanted = [saved.step(), saved.step()]
    with pytest.raises(sk.MismatchError, match="model"):
        Training(1).accelerator.load_state(tmp_path)
    (loaded := Training(1)).accelerator.register_load_state_pre_hook(load)
    loaded.accelerator.load_state(tmp_path)
    assert [loaded.step(), loaded.step()] == wanted


def test_a_pickled_object_loads_only_with_consent(tmp_path):
    (saved := Training()).progress.value = ValueError("anything")
    saved.accelerator.save_state(tmp_path)
    with pytest.raises(sk.Error, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
        saved.accelerator.load_state(tmp_path)
    (loaded := Training()).accelerator.load_state(tmp_path, {"weights_only": False})
    assert loaded.progress.value.args == ("anything",)


def test_a_registered_object_that_is_now_missing_is_an_error(tmp_path):
    (saved := Training()).accelerator.register_for_checkpointing(Holder())
    saved.accelerator.save_state(tmp_path)
    saved.accelerator.wait_for_checkpoint()
    with pytest.raises(sk.MismatchError, match="custom_checkpoint_1"):
        Training().accelerator.load_state(tmp_path)


def test_a_stock_save_replaces_one_of_shardkeep(tmp_path, monkeypatch):
    (saved := Training(0)).accelerator.save_state(tmp_path)
    saved.step()
    monkeypatch.setenv("SHARDKEEP_STOCK_SAVES", "1")
    saved.accelerator.save_state(tmp_path)
    (loaded := Training(1)).accelerator.load_state(tmp_path)
    assert_same(loaded.model.state_dict(), saved.model.state_dict())


def load_a_schedule(path):
    with warns_on_rank_0("another pace"):
        Training(step_scheduler_with_optimizer=True).accelerator.load_state(path)


def test_a_schedule_that_counts_processes_is_pointed_out(jobs, tmp_path):
    (saved := Training()).accelerator.save_state(tmp_path)
    saved.accelerator.wait_for_checkpoint()
    jobs(2).run(load_a_schedule, tmp_path)


def test_a_hook_may_save_other_weights(tmp_path):
    def save(models, weights, folder):
        weights[0] = mlp(7).state_dict()

    (saved := Training(0)).accelerator.register_save_state_pre_hook(save)
    saved.accelerator.save_state(tmp_path)
    saved.accelerator.load_state(tmp_path)
    assert_same(saved.model.cpu().state_dict(), mlp(7).state_dict())


def test_a_save_blocks_only_if_it_overwrites_a_checkpoint_beside_other_files(tmp_path):
    accelerator, returned, seen = Training().accelerator, threading.Event(), []
    accelerator.save_state(tmp_path)
    for patience in 20, 0.5:
        returned.clear()
        with during_save(1, lambda seconds=patience: seen.append(returned.wait(seconds))):
            accelerator.save_state(tmp_path)
        returned.set()
        accelerator.wait_for_checkpoint()
        (tmp_path / "step.json").write_text("1")
    assert seen == [True, False]


def test_a_link_to_a_folder_is_followed(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    (accelerator := Training().accelerator).save_state(tmp_path / "link")
    accelerator.wait_for_checkpoint()
    assert (tmp_path / "scratch/index.pb").exists()


def test_a_stock_checkpoint_loads_beside_the_files_of_a_killed_save(tmp_path):
    (saved := Training(0, accelerate.Accelerator)).accelerator.save_state(tmp_path)
    (tmp_path / "0123456789abcdef-00000-0.shard").touch()
    (loaded := Training(1)).accelerator.load_state(tmp_path)
    assert_same(loaded.model.state_dict(), saved.model.state_dict())


def test_the_last_save_may_go_to_the_folder_that_holds_the_others(tmp_path):
    (saved := Training(0)).accelerator.save_state(tmp_path / "step_5")
    saved.step()
    saved.accelerator.save_state(tmp_path)
    (loaded := Training(1)).accelerator.load_state(tmp_path)
    assert loaded.step() == saved.step()
