"""An export that overwrites takes the old model's place, and nothing else's."""

import re
import stat

import pytest
import safetensors.torch
import torch
from checks import assert_same, counting

import shardkeep as sk

HF = {"format": "hf", "prefix": "", "assets": {"config.json": "{}"}, "overwrite": True}


def test_files_that_only_resemble_the_model_stay(path):
    sk.export({"a": counting(9), "b": counting(9)}, path, max_file_size=1, **HF)
    safetensors.torch.save_file({"a": counting(2)}, path / "model-ema.safetensors")
    sk.convert(path / "model-ema.safetensors", path, **HF)
    names = {file.name for file in path.iterdir()}
    assert names == {"config.json", "model.safetensors", "model-ema.safetensors"}
    assert_same(sk.read(path), {"a": counting(2)})


@pytest.mark.parametrize("name", ["rank_0-world_1.pt", "model_state_dict.pt"])
def test_another_trainers_checkpoint_is_refused(path, name):
    path.mkdir()
    torch.save({"w": counting(2)}, path / name)
    with pytest.raises(sk.UnsupportedError, match="another trainer's"):
        sk.export({"w": counting(3)}, path, **HF)
    assert [file.name for file in path.iterdir()] == [name]


@pytest.mark.parametrize(("format", "mode"), [("torch", 0o600), ("dcp", 0o700)])
def test_what_was_private_stays_so(path, format, mode):
    sk.export({"w": counting(2)}, path, format=format)
    path.chmod(mode)
    sk.export({"w": counting(3)}, path, format=format, overwrite=True)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_a_value_that_cannot_be_read_is_not_lost(path, format):
    torch.save({"w": counting(2), "odd": re.compile("a")}, path)
    before = path.read_bytes()
    target = path if format == "torch" else path.with_name("folder")
    with pytest.raises(sk.UnsupportedError, match=r"'odd'.*`drop`"):
        sk.convert(path, target, format=format, overwrite=True)
    assert path.read_bytes() == before
    sk.convert(path, target, format=format, overwrite=True, drop="odd")
    assert_same(sk.read(target), {"w": counting(2)})


def test_one_of_many_files_that_is_replaced_during_a_load_is_not_mixed_in(path, tmp_path):
    def filled(version):
        return {f"t{i}": torch.full((1 << 10,), version) for i in range(200)}

    class Replacing:
        """A load asks for its state after it has opened the files."""

        def state_dict(self):
            for file in (tmp_path / "next").iterdir():
                file.replace(path / file.name)
            return state

        def load_state_dict(self, _):
            pass

    sk.export(filled(1), path, max_file_size=1, **HF)
    sk.export(filled(2), tmp_path / "next", max_file_size=1, **HF)
    state = filled(0)
    sk.load(Replacing(), path)
    assert_same(state, filled(2))


def test_a_save_over_another_tools_files_says_that_they_stay(path):
    sk.export({"w": counting(2)}, path, **HF)
    with pytest.warns(sk.CheckpointWarning, match=r"model\.safetensors\) stays"):
        sk.save({"w": counting(3)}, path, overwrite=True)
    assert_same(sk.read(path), {"w": counting(3)})


def test_other_files_are_kept_and_not_copied(path):
    sk.export({"w": counting(2)}, path, **HF)
    with (path / "log.txt").open("w") as log:
        sk.export({"w": counting(3)}, path, **HF)
        log.write("goes on")
    assert (path / "log.txt").read_text() == "goes on"


def test_an_export_that_was_killed_among_its_files_needs_no_swap(path):
    path.mkdir()
    (path / "model-00001-of-00003.safetensors").touch()
    (path / ".shardkeep-0-0.draft").mkdir()
    folder = path.stat().st_ino
    sk.export({"w": counting(3)}, path, **HF)
    assert path.stat().st_ino == folder
    assert [file.name for file in path.glob("*.safetensors")] == ["model.safetensors"]
