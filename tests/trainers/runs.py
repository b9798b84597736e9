"""What a framework held when it saved, and the tests that the runs of all frameworks pass."""

import copy
import json
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import assert_same
from helpers import shardkeep
from torch.distributed.tensor import DTensor

import shardkeep as sk

STEPS = [4, 8, 12]


def plain(value):
    """A copy that `assert_same` can compare: whole tensors, and lists for NumPy's arrays."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.tolist()
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def generators():
    return plain([torch.get_rng_state(), np.random.get_state(), random.getstate()])


def draw():
    """Moves every generator on, and differently on each rank."""
    for _ in range(1 + (dist.get_rank() if dist.is_initialized() else 0)):
        torch.rand(()), np.random.rand(), random.random()


def snapshot(state):
    return {
        name: generators() if name == "rng" else plain(part.state_dict())
        for name, part in state.items()
    }


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def listed(root):
    return [
        (one["step"], one["name"]) for one in json.loads(shardkeep("ls", root, "--json").stdout)
    ]


@dataclass
class Run:
    """A run folder, and the framework's live state at each of its saves."""

    root: Path
    fresh: Callable[[], dict]  # Makes the untrained objects of a restarted job.
    names: dict[int, str] = field(default_factory=dict)
    states: dict[int, dict] = field(default_factory=dict)

    def record(self, step, path, state):
        self.names[step] = str(Path(path).relative_to(self.root))
        self.states[step] = snapshot(state)

    def path(self, step):
        return self.root / self.names[step]

    def assert_resumes(self, at, *, root=None, state=None, paths=None, **options):
        state = state or self.fresh()
        draw()
        with sk.Checkpointer(root or self.root) as checkpointer:
            result = checkpointer.resume(state, **options)
        assert (result.source, result.step) == ("run", at)
        assert Path(result.path) in (paths or [self.path(at)])
        assert_same(snapshot(state), {name: self.states[at][name] for name in state})
        return result

    def assert_refused(self, *words, state=None):
        """Checks that a resume fails with all of `words`, and leaves the model alone."""
        state = state or self.fresh()
        before = plain(state["model"].state_dict())
        with pytest.raises(sk.Error) as error:
            sk.Checkpointer(self.root).resume(state)
        assert [word for word in words if word not in str(error.value)] == [], error.value
        assert_same(plain(state["model"].state_dict()), before)


class EveryRun:
    """The tests for any framework. The module's fixture `original` has checkpoints at STEPS."""

    counter_file: str  # Where the step is, below the checkpoint's path.

    def test_the_newest_resumes_with_every_part(self, run):
        run.assert_resumes(12)

    def test_it_resumes_from_the_folder_that_holds_the_checkpoints(self, run):
        run.assert_resumes(12, root=run.path(12).parent)

    def test_it_goes_on_in_a_new_folder(self, run, tmp_path):
        run.assert_resumes(12, root=tmp_path / "new", from_run=run.root)

    @pytest.mark.parametrize("step", STEPS)
    def test_any_of_its_steps_resumes(self, run, step):
        run.assert_resumes(step, step=step)

    def test_a_step_that_it_lacks_is_an_error(self, run):
        with pytest.raises(sk.NotFoundError):
            sk.Checkpointer(run.root).resume(run.fresh(), step=2)

    def test_a_newest_checkpoint_that_is_cut_short_is_an_error_with_the_candidates(self, run):
        cut_short(run.path(12) / self.counter_file)
        run.assert_refused(run.path(12).name, run.path(8).name)
        run.assert_resumes(8, step=8)

    def test_ls_lists_it_oldest_first(self, run):
        assert listed(run.root) == [(step, run.names[step]) for step in STEPS]

    def test_a_native_save_follows_it_and_removes_nothing(self, run):
        theirs, state = set(run.root.rglob("*")), run.fresh()
        with sk.Checkpointer(run.root, keep_last=1) as checkpointer:
            assert checkpointer.resume(state).step == 12
            checkpointer.save(state, 13)
        assert theirs <= set(run.root.rglob("*"))

        state = run.fresh()
        assert sk.Checkpointer(run.root).resume(state).step == 13
        assert_same(snapshot(state), run.states[12])
        assert [step for step, _ in listed(run.root)] == [*STEPS, 13]


class EveryFolderOfFiles(EveryRun):
    """More tests, for checkpoints that are a `model.safetensors` and a file for each other part."""

    files: tuple[str, ...]  # The files that follow the weights, in the order of writing.

    def assert_has_every_part(self, tree, run):
        raise NotImplementedError

    def test_a_read_has_the_weights_and_a_part_for_each_file(self, run):
        self.assert_has_every_part(sk.read(run.path(12)), run)

    def test_a_conversion_keeps_every_part(self, run, tmp_path):
        sk.convert(run.path(12), tmp_path / "native")
        self.assert_has_every_part(sk.read(tmp_path / "native"), run)

    def test_the_model_alone_loads_strictly(self, run):
        sk.load(model := run.fresh()["model"], run.path(8), strict=True)
        assert_same(plain(model.state_dict()), run.states[8]["model"])

    def test_verify_reads_every_file(self, run):
        assert not sk.verify(run.path(12)).damage
        for name in self.files:
            whole = (file := run.path(12) / name).read_bytes()
            cut_short(file)
            try:
                found = sk.verify(run.path(12)).damage
            except sk.CorruptError as error:
                found = error
            assert name in str(found)
            file.write_bytes(whole)

    def stop_while_writing(self, folder, name):
        """Leaves the folder as a job does that is killed in the middle of this file."""
        for later in self.files[self.files.index(name) + 1 :]:
            (folder / later).unlink()
        cut_short(folder / name)
