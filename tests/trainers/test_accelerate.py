"""Project folders of Accelerate's `save_state`, with automatic naming."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration
from checks import assert_same, mlp
from ranks import on_ranks
from runs import EveryFolderOfFiles, Run, draw, listed, plain

import shardkeep as sk


class Progress:
    def state_dict(self):
        return {"samples": 96}

    def load_state_dict(self, state):
        raise NotImplementedError


def fresh(seed=1):
    model = mlp(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=5),
        "rng": sk.RngState(),
    }


def prepare(root, state, **project):
    """Gives an Accelerator, and the state in its wrappers."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=2,
        project_config=ProjectConfiguration(str(root), automatic_checkpoint_naming=True, **project),
    )
    # Accelerate makes a scaler by itself only for fp16 on a GPU.
    accelerator.scaler = state["scaler"]
    names = "model", "optimizer", "scheduler"
    wrapped = accelerator.prepare(*(state[name] for name in names))
    return accelerator, state | dict(zip(names, wrapped, strict=True))


def train(root, every=4, custom=False, **project):
    """Takes two batches a step, so that the `step` in `random_states_0.pkl` is not the step."""
    run, state = Run(root, fresh), fresh(0)
    accelerator, wrapped = prepare(root, state, **project)
    if custom:
        accelerator.register_for_checkpointing(Progress())
    for step in range(1, 13):
        for _ in range(2):
            with accelerator.accumulate(wrapped["model"]):
                draw()
                accelerator.backward(wrapped["model"](torch.rand(4, 5)).square().mean())
                wrapped["optimizer"].step()
                wrapped["scheduler"].step()
                wrapped["optimizer"].zero_grad()
        if step % every == 0:
            run.record(step, accelerator.save_state(), state)
    accelerator.wait_for_everyone()
    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("accelerate"))


class TestRun(EveryFolderOfFiles):
    counter_file = "optimizer.bin"
    files = ("optimizer.bin", "scheduler.bin", "scaler.pt", "random_states_0.pkl")

    def assert_has_every_part(self, tree, run):
        folder = run.path(12)
        wanted = safetensors.torch.load_file(folder / "model.safetensors")
        parts = "optimizer", "scheduler", "scaler", "random_states"
        for part, name in zip(parts, self.files, strict=True):
            wanted[part] = torch.load(folder / name, weights_only=False)
        assert_same(plain(tree), plain(wanted))

    @pytest.mark.parametrize("name", files[:-1])
    def test_a_save_that_was_killed_is_passed_over(self, run, name):
        self.stop_while_writing(run.path(12), name)
        run.assert_resumes(8)


def test_no_other_number_is_taken_for_the_step(run):
    assert run.path(12).name == "checkpoint_2"
    assert torch.load(run.path(12) / "random_states_0.pkl", weights_only=False)["step"] == 24
    assert sk.Checkpointer(run.root).resume({"model": mlp(1)}).step == 12


def test_prepared_objects_resume(run):
    run.assert_resumes(12, state=prepare(run.root, fresh())[1])


def test_ordinals_of_two_digits_and_a_total_limit(tmp_path):
    run = train(tmp_path, every=1, total_limit=3)
    run.assert_resumes(12)
    assert listed(tmp_path) == [(n + 1, f"checkpoints/checkpoint_{n}") for n in (9, 10, 11)]


def test_a_restart_that_counts_from_zero_again_is_still_the_newest(run):
    run.path(4).rename(run.root / "checkpoints/checkpoint_3")
    run.names[4], run.names[12] = "checkpoints/checkpoint_3", run.names[4]
    (run.root / "checkpoints/checkpoint_2").rename(run.path(12))
    run.assert_resumes(12)


def test_a_registered_object_is_a_part(tmp_path):
    tree = sk.read(train(tmp_path, custom=True).path(12))
    parts = [part for name, part in tree.items() if name.startswith("custom_checkpoint")]
    assert parts == [Progress().state_dict()]


@on_ranks(2)
def test_each_rank_gets_its_own_generators(tmp_path):
    run = train(tmp_path)
    assert (run.path(12) / f"random_states_{dist.get_rank()}.pkl").exists()
    # The scheduler steps once for each process, so its `last_epoch` is not the step either.
    assert run.states[12]["scheduler"]["last_epoch"] == 24
    run.assert_resumes(12)
    run.assert_resumes(8, step=8)
