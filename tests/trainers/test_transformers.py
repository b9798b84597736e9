"""Output folders of transformers' Trainer."""

import functools
import json
import math

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from checks import assert_same, warns_on_rank_0
from ranks import on_ranks
from runs import STEPS, EveryFolderOfFiles, Run, draw, listed, plain

import shardkeep as sk


def make_trainer(root, seed, tied=False, **arguments):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
    )
    model = transformers.LlamaForCausalLM(config)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (20, 4))]
    arguments = transformers.TrainingArguments(
        root,
        use_cpu=True,
        max_steps=12,
        save_steps=4,
        per_device_train_batch_size=2,
        lr_scheduler_type="cosine",
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    # Accelerate makes a scaler by itself only for fp16 on a GPU.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    return trainer


def state_of(trainer):
    return {
        "model": trainer.model,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        "rng": sk.RngState(),
    }


def fresh(root, **options):
    trainer = make_trainer(root, 1, **options)
    trainer.create_optimizer_and_scheduler(12)
    return state_of(trainer)


def train(root, **options):
    trainer = make_trainer(root, 0, **options)
    run = Run(root, functools.partial(fresh, root, **options))

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            draw()
            if state.global_step == 1:
                trainer.log({"diverged": math.nan, "overflowed": math.inf})

        def on_save(self, args, state, control, **_):
            step = state.global_step
            run.record(step, root / f"checkpoint-{step}", state_of(trainer))

    trainer.add_callback(Recorder())
    trainer.train()
    return run, trainer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trainer"))[0]


class TestRun(EveryFolderOfFiles):
    counter_file = "trainer_state.json"
    files = (
        "training_args.bin",
        "optimizer.pt",
        "scheduler.pt",
        "scaler.pt",
        "rng_state.pth",
        "trainer_state.json",
    )

    def assert_has_every_part(self, tree, run):
        folder = run.path(12)
        assert tree.pop("training_args").save_steps == 4
        # The values are compared as text, since NaN equals nothing.
        text = functools.partial(json.dumps, sort_keys=True)
        wanted = text(json.loads((folder / "trainer_state.json").read_text()))
        assert "NaN" in wanted
        assert text(tree.pop("trainer_state")) == wanted

        wanted = safetensors.torch.load_file(folder / "model.safetensors")
        for name in "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth":
            wanted[name.split(".")[0]] = torch.load(folder / name, weights_only=False)
        assert_same(plain({key: tree[key] for key in wanted}), plain(wanted))

    @pytest.mark.parametrize("name", files[:-1])
    def test_a_save_that_was_killed_is_passed_over(self, run, name):
        self.stop_while_writing(run.path(12), name)
        run.assert_resumes(8)

    def test_a_finished_save_with_a_damaged_optimizer_is_an_error(self, run):
        (run.path(12) / "optimizer.pt").write_bytes(b"")
        run.assert_refused("checkpoint-12", "optimizer.pt")


@pytest.mark.parametrize("weights", ["final", "older"])
def test_the_model_in_the_root_is_no_checkpoint(tmp_path, weights):
    run, trainer = train(tmp_path)
    if weights == "older":  # As after `load_best_model_at_end`.
        trainer.model.load_state_dict(run.states[4]["model"])
    trainer.save_model()
    trainer.save_state()
    run.assert_resumes(12, state={"model": run.fresh()["model"]})
    run.assert_resumes(12)
    assert listed(tmp_path) == [(step, f"checkpoint-{step}") for step in STEPS]


def test_tied_weights_are_saved_once_and_resume(tmp_path):
    run, _ = train(tmp_path, tied=True)
    assert "lm_head.weight" not in safetensors.torch.load_file(run.path(12) / "model.safetensors")
    run.assert_resumes(12)


def test_save_only_model_resumes_the_model_and_no_more(tmp_path):
    run, _ = train(tmp_path, save_only_model=True)
    run.assert_resumes(12, state={"model": run.fresh()["model"]})
    run.assert_refused("optimizer")


@on_ranks(2)
def test_each_rank_gets_its_own_generators(tmp_path):
    run, trainer = train(tmp_path)
    trainer.save_model()
    trainer.save_state()
    dist.barrier()
    assert (run.path(12) / "rng_state_1.pth").exists()
    run.assert_resumes(12)
    run.assert_resumes(8, step=8)


@on_ranks(2)
def test_a_save_that_only_another_rank_began_is_passed_over(tmp_path):
    run, _ = train(tmp_path)
    dist.barrier()
    if dist.get_rank() == 0:
        for file in list(run.path(12).iterdir()):
            if file.name != "rng_state_1.pth":
                file.unlink()
    dist.barrier()
    with warns_on_rank_0("checkpoint-12' is passed over"):
        run.assert_resumes(8)
