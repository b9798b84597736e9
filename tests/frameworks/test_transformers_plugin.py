"""shardkeep.transformers, with the real Trainer."""

import contextlib
import json
import shutil
import threading
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from checks import assert_same, files_up_to
from fsdp_on_cpus import fsdp_on_cpus
from migration import (
    BATCH,
    DEVICE,
    STEPS,
    assert_moves_and_survives,
    assert_outlives_a_node,
    during_save,
    rank,
    world_size,
)
from ranks import on_ranks
from transformers.trainer_utils import get_last_checkpoint

import shardkeep as sk
from shardkeep.transformers import Trainer


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


class NoteStart(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.step = state.global_step


def make(root, kind=Trainer, until=STEPS, dropout=0.0, callbacks=(), **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        attention_dropout=dropout,
    )
    tokens = torch.randint(16, (5 * BATCH, 4), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": one, "labels": one} for one in tokens]
    arguments = {"save_steps": 2, "learning_rate": 0.03, "logging_steps": 1} | arguments
    arguments = transformers.TrainingArguments(
        root,
        use_cpu=DEVICE == "cpu",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH // world_size(),
        disable_tqdm=True,
        **arguments,
    )
    model = transformers.LlamaForCausalLM(config)
    callbacks = [StopAt(until), *callbacks]
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:6], callbacks=callbacks)


def finding_cpu_0():
    """On several CPU ranks, the stock class asks `torch.load` for an unknown device."""
    restore = torch.serialization.default_restore_location
    return mock.patch(
        "torch.serialization.default_restore_location",
        lambda storage, place: restore(storage, place.replace("cpu:0", "cpu")),
    )


@fsdp_on_cpus()
def train(root, stock, until, fsdp_version=None, **arguments):
    """Finds its checkpoint as transformers' own example scripts do."""
    if fsdp_version:
        config = {"version": fsdp_version, "sync_module_states": False}
        arguments |= {"fsdp": True, "fsdp_config": config}
    last = get_last_checkpoint(root) if root.exists() else None
    kind = transformers.Trainer if stock else Trainer
    trainer = make(root, kind, until, save_total_limit=1, **arguments)
    if fsdp_version == 1:
        # On CPUs, the full state dict of FSDP1 has wrong moments.
        plugin = trainer.accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("SHARDED_STATE_DICT")
    trainer.add_callback(start := NoteStart())
    with finding_cpu_0() if stock else contextlib.nullcontext():
        trainer.train(resume_from_checkpoint=last)
    first = start.step
    logged = trainer.state.log_history
    return {
        line["step"]: line["loss"] for line in logged if "loss" in line and line["step"] > first
    }


def names(root):
    return sorted(path.name for path in root.iterdir())


@pytest.mark.quick
def test_a_run_under_ddp_moves_and_survives(jobs, tmp_path):
    assert_moves_and_survives(jobs, tmp_path, train)


@pytest.mark.parametrize("version", [None, 2])
def test_the_local_tier_saves_the_steps_between_checkpoints(jobs, tmp_path, version):
    assert_outlives_a_node(jobs, tmp_path, train, save_steps=4, fsdp_version=version)


class RunsAfter(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def train_and_fail(root, step, **arguments):
    """Returns the error, whose traceback keeps the Trainer alive."""
    trainer = make(root, save_steps=4, callbacks=[RunsAfter(step, lambda: 1 / 0)], **arguments)
    with pytest.raises(ZeroDivisionError) as raised:
        trainer.train()
    return raised.value, trainer.model.state_dict()


@pytest.mark.quick
def test_a_retry_in_the_same_process_gets_the_last_step_from_the_tier(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_LOCAL", str(tmp_path / "node"))
    train_and_fail(root := tmp_path / "run", 2)
    _error, weights = train_and_fail(root, 7)
    resumed = make(root, save_steps=4, callbacks=[start := NoteStart()])
    resumed.add_callback(RunsAfter(7, lambda: assert_same(resumed.model.state_dict(), weights)))
    resumed.train(True)
    assert start.step == 7


def test_a_second_job_is_refused_the_tier_of_one_that_is_training(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_LOCAL", str(tmp_path / "node"))
    train_and_fail(root := tmp_path / "run", 2)
    second = make(root, save_steps=100)

    def resume_beside():
        first._tier._opened().wait()
        with pytest.raises(sk.ExistsError, match="another job is still training"):
            second.train(True)

    first = make(root, save_steps=100, callbacks=[RunsAfter(2, resume_beside)])
    first.train()
    assert not (root / "checkpoint-2").exists()


@pytest.mark.parametrize("kind", [Trainer, transformers.Trainer, None])
def test_the_tier_does_not_outlive_the_checkpoint_that_it_follows(tmp_path, monkeypatch, kind):
    root = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setenv("SHARDKEEP_LOCAL", str(tmp_path / "node"))
        train_and_fail(root, 9)
    shutil.rmtree(root / "checkpoint-8")
    if kind is not None:
        make(root, kind, until=8, save_steps=4).train()
    monkeypatch.setenv("SHARDKEEP_LOCAL", str(tmp_path / "node"))
    with pytest.warns(sk.CheckpointWarning, match="the local tier is not used"):
        make(root, save_steps=4, callbacks=[start := NoteStart()]).train(True)
    assert start.step == (8 if kind else 4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_under_fsdp_moves_and_survives(jobs, tmp_path, version):
    assert_moves_and_survives(jobs, tmp_path, train, version == 2, fsdp_version=version)


@pytest.mark.quick
def test_a_resume_has_the_bits_of_the_whole_run_and_passes_over_an_unfinished_folder(tmp_path):
    def weights(root, until, resume=None):
        torch.manual_seed(bool(resume))
        (trainer := make(root, until=until, dropout=0.3)).train(resume)
        return trainer.model.state_dict()

    weights(tmp_path / "a", 6)
    (tmp_path / "a/checkpoint-8").mkdir()
    with pytest.warns(sk.CheckpointWarning, match="checkpoint-8 is passed over"):
        resumed = weights(tmp_path / "a", STEPS, True)
    assert_same(resumed, weights(tmp_path / "b", STEPS))
    assert sk.verify(tmp_path / "a/checkpoint-8").has_checksums


@pytest.mark.quick
def test_training_goes_on_during_a_save_and_the_last_checkpoint_stays(tmp_path):
    went_on, seen = threading.Event(), []

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                seen.append(get_last_checkpoint(tmp_path))
                went_on.set()

    with during_save(2, lambda: seen.append(went_on.wait(20))):
        make(tmp_path, until=6, save_total_limit=1, callbacks=[Watcher()]).train()
    assert seen == [str(tmp_path / "checkpoint-2"), True]
    assert names(tmp_path) == ["checkpoint-6"]


def test_a_callback_finds_the_checkpoint_whole(tmp_path):
    steps = []

    class Uploader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            assert not sk.verify(folder).damage
            steps.append(json.loads((folder / "trainer_state.json").read_text())["global_step"])

    make(tmp_path, until=4, callbacks=[Uploader()]).train()
    assert steps == [2, 4]


@pytest.mark.parametrize("limit", [1, 2, None])
def test_the_best_model_and_the_kept_folders_are_those_of_the_stock_class(tmp_path, limit):
    def outcome(kind, root):
        torch.manual_seed(0)
        stopping = transformers.EarlyStoppingCallback(3)
        best = {"load_best_model_at_end": True, "greater_is_better": True}
        best |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        trainer = make(root, kind, save_total_limit=limit, callbacks=[stopping], **best)
        trainer.train()
        kept = names(root)
        state = json.loads((root / kept[-1] / "trainer_state.json").read_text())
        trainer.save_model()
        final = transformers.LlamaForCausalLM.from_pretrained(root).state_dict()
        assert trainer.state.best_global_step < trainer.state.global_step
        return kept, state["stateful_callbacks"], final

    assert_same(outcome(Trainer, tmp_path / "a"), outcome(transformers.Trainer, tmp_path / "b"))


def test_a_checkpoint_converts_to_a_folder_for_from_pretrained(tmp_path):
    (trainer := make(tmp_path, until=2)).train()
    folder = tmp_path / "checkpoint-2"
    sk.convert(folder, tmp_path / "model", format="hf", assets=folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same(model.to(DEVICE).state_dict(), trainer.model.state_dict())
    assert not {"index.pb", "rng_state.pth"} & {*names(tmp_path / "model")}
    assert not list(tmp_path.glob("model/*.shard"))


def test_weights_alone_are_saved_for_from_pretrained(tmp_path):
    (trainer := make(tmp_path, until=2, save_only_model=True)).train()
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert_same(model.to(DEVICE).state_dict(), trainer.model.state_dict())


@pytest.mark.usefixtures("capsys")  # The limit would also apply to a log file.
def test_a_save_that_fails_ends_the_training_and_removes_nothing(tmp_path):
    make(tmp_path, until=2, save_total_limit=1).train()
    with files_up_to(16_000), pytest.raises(sk.StorageError):
        make(tmp_path, until=4, save_total_limit=1).train(True)
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    assert not sk.verify(tmp_path / "checkpoint-2").damage


def test_a_save_replaces_an_older_checkpoint_of_its_step_and_spares_other_files(tmp_path):
    make(tmp_path, transformers.Trainer, until=2).train()
    for name in "ema.pt", "checkpoint-is-incomplete.txt":
        (tmp_path / "checkpoint-2" / name).write_text("mine")
    make(tmp_path, until=2).train()
    left = set(names(tmp_path / "checkpoint-2"))
    assert not left & {"model.safetensors", "optimizer.pt", "checkpoint-is-incomplete.txt"}
    assert left > {"ema.pt", "index.pb", "trainer_state.json"}


@on_ranks(2)
def test_under_ddp_only_rank_0_needs_the_folder(tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    make(tmp_path / str(rank()), until=4, **best).train()
    assert names(tmp_path / "0") == ["checkpoint-2", "checkpoint-4"]
