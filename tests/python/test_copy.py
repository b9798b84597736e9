"""`copy` moves checkpoints and runs whole, and goes on where it was stopped."""

import json
import os
import shutil
import subprocess
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, files_up_to
from helpers import SHARDKEEP, flip, mpirun, shardkeep

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_at(step):
    return {"frozen": counting(1_500_000), "trained": counting(1000) + step}


@pytest.fixture
def run(tmp_path):
    """Five checkpoints that share files. The last has rolled the run back, to a lower step."""
    rules = {"format": "safetensors"}
    with sk.Checkpointer(tmp_path / "run", export_every=40, export_rules=rules) as run:
        for step in 10, 20, 30, 40:
            run.save(state_at(step), step, pinned=step == 20, metrics={"loss": 1 / step})
        run.resume(state_at(0), step=30)
        run.save(state_at(35), 35)
    (tmp_path / "run/log.txt").write_text("step 35\n")
    (next((tmp_path / "run").glob("step-*30-*")) / "notes.json").write_text("{}")
    return tmp_path / "run"


def tree(folder):
    """Each file's contents, and the names that share its inode."""
    files = {p.relative_to(folder): p for p in folder.rglob("*") if p.is_file()}
    return {
        name: (path.read_bytes(), [other for other in sorted(files) if files[other].samefile(path)])
        for name, path in files.items()
    }


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.mpi)])
def test_a_run_keeps_its_pins_order_and_sharing(run, path, ranks):
    command = "copy", run, path, "--json"
    printed = shardkeep(*command) if ranks == 1 else mpirun(ranks, SHARDKEEP, *command)
    assert tree(path) == tree(run)
    assert sk.list_checkpoints(path) == sk.list_checkpoints(run)
    assert (path / "latest").readlink() == (run / "latest").readlink()
    report = json.loads(printed.stdout)
    assert report["checkpoints"] == 5
    assert report["bytes_shared"] == sum(info.bytes_reused for info in sk.list_checkpoints(run)) > 0
    with sk.Checkpointer(path) as copied:
        assert copied.resume(state_at(0)).step == 35


def test_a_second_copy_adds_only_what_is_new(run, path):
    sk.copy(run, path)
    with sk.Checkpointer(run) as more:
        more.resume(state_at(0))
        for step in 36, 37, 38:
            written = more.save(state_at(step), step).result().bytes_written
            (run / "log.txt").write_text(f"step {step}\n")
            with pytest.warns(sk.CheckpointWarning, match="log.txt' exists with other contents"):
                assert sk.copy(run, path).bytes_copied == written
    assert written < 10_000
    assert sk.verify(path, all=True).damage == []


def test_a_copy_that_was_stopped_shows_no_checkpoint_and_goes_on(tmp_path, path):
    state = {"a": counting(1000), "b": counting(2000), "c": counting(500_000)}
    sk.save(state, tmp_path / "source", max_file_size=1)
    with files_up_to(1 << 20), pytest.raises(sk.StorageError):
        sk.copy(tmp_path / "source", path)
    with pytest.raises(sk.NotFoundError):
        sk.read(path)
    first, second = sorted(path.glob("*.shard"))[:2]
    flip(second, 5)
    assert sk.copy(tmp_path / "source", path).bytes_present == first.stat().st_size
    assert tree(path) == tree(tmp_path / "source")


def test_damaged_and_unfinished_checkpoints_are_left_out(run, path):
    names = [info.name for info in sk.list_checkpoints(run)]
    flip(min((run / names[3]).glob("*.shard"), key=lambda file: file.stat().st_size), 7)
    flip(run / names[0] / "index.pb", 7)
    (run / "step-000000050-00000000000000aa").mkdir()
    (run / "step-000000050-00000000000000aa/00000000000000aa.pending").touch()
    printed = shardkeep("copy", run, path, status=1).stdout
    assert "LEFT OUT 2 damaged checkpoints, 3 checkpoints" in printed
    assert f"'{run / names[3]}/" in printed
    assert [info.step for info in sk.list_checkpoints(path)] == [20, 30, 35]
    assert sk.verify(path, all=True).damage == []


def test_one_checkpoint_of_a_run(run, path):
    sk.copy(run / "latest", path)
    assert_same(sk.read(path), state_at(35))


@pytest.mark.parametrize("tool", ["torch", "dcp", "hf"])
def test_other_tools_checkpoints(tmp_path, path, tool):
    source = tmp_path / "source"
    if tool == "torch":
        torch.save(state_at(1), source)
    elif tool == "dcp":
        dcp.save(state_at(1), checkpoint_id=source)
    else:
        sk.export(state_at(1), source, format="hf", max_file_size=1, assets={"config.json": "{}"})
    source.chmod(0o700)
    sk.copy(source, path)
    assert sk.diff(source, path).differences == []
    assert tree(path) == tree(source)
    assert path.stat().st_mode == source.stat().st_mode
    assert sk.copy(source, path).bytes_copied == 0


def test_nothing_is_replaced(run, tmp_path, path):
    sk.save(state_at(1), path)
    torch.save(state_at(1), tmp_path / "a.pt")
    torch.save(state_at(2), tmp_path / "b.pt")
    before = tree(tmp_path)
    for source, target in (run, path), (run / "latest", path), (path, run), ("a.pt", "b.pt"):
        with pytest.raises(sk.ExistsError):
            sk.copy(tmp_path / source, tmp_path / target)
    with pytest.raises(sk.ArgumentError, match="the source"):
        sk.copy(run, run / "inner")
    (tmp_path / "empty").mkdir()
    with pytest.raises(sk.NotFoundError):
        sk.copy(tmp_path / "empty", tmp_path / "new")
    assert tree(tmp_path) == before


def test_no_link_is_followed_out_of_the_source(run, tmp_path, path):
    (tmp_path / "secret").write_text("no")
    os.symlink(tmp_path / "secret", run / "key")
    os.symlink(".", run / "loop")
    with pytest.warns(sk.CheckpointWarning, match="is left out"):
        assert len(sk.copy(run, path).warnings) == 2
    assert not {"key", "loop"} & set(os.listdir(path))


def test_a_run_that_lost_its_links_to_cp_gets_them_back(run, tmp_path, path):
    sk.copy(shutil.copytree(run, tmp_path / "flat"), path)
    assert tree(path) == tree(run)


def trainers_file(step):
    return {"model": {"w": torch.full((300,), float(step))}, "global_step": step}


def test_a_run_is_not_mixed_into_another(run, path):
    with sk.Checkpointer(path) as other:
        other.save(state_at(1), 1)
    before = tree(path)
    with pytest.raises(sk.ExistsError, match="another run"):
        sk.copy(run, path)
    assert tree(path) == before


def test_a_file_is_not_parted_from_its_siblings(tmp_path, path):
    torch.save(trainers_file(5), tmp_path / "iter_5.pt")
    torch.save({"state": {}, "param_groups": []}, tmp_path / "iter_5_optim.pt")
    with pytest.raises(sk.ArgumentError, match="one of 2 files"):
        sk.copy(tmp_path / "iter_5.pt", path)
    torch.save(trainers_file(5), tmp_path / "alone.pt")
    with pytest.raises(sk.ArgumentError, match="is a folder"):
        sk.copy(tmp_path / "alone.pt", f"{path}/")
    assert not path.exists()


def test_another_tools_folder_appears_whole_or_not_at_all(tmp_path, path):
    source = tmp_path / "source"
    for step, teacher in (10, 1), (20, 500_000):
        (source / f"step_{step}").mkdir(parents=True)
        torch.save(trainers_file(step), source / f"step_{step}/model.pt")
        torch.save({"state": {}, "param_groups": []}, source / f"step_{step}/optimizer.pt")
        torch.save({"t": torch.zeros(teacher)}, source / f"step_{step}/teacher.pt")
    limited = ["bash", "-c", 'trap "" XFSZ; ulimit -f 500; exec shardkeep copy "$0" "$1"']
    assert subprocess.run([*limited, source, path], capture_output=True).returncode == 2
    assert [info.name for info in sk.list_checkpoints(path)] == ["step_10"]
    assert sk.copy(source, path).checkpoints == 2
    assert tree(path) == tree(source)


@pytest.mark.parametrize("moving", ["latest_checkpoint.txt", "last.ckpt"])
def test_a_second_copy_follows_what_the_trainer_has_rewritten(tmp_path, path, moving):
    source = tmp_path / "source"
    source.mkdir()
    # The last turn is a rollback, which only a pointer can make.
    for step in (100, 200, 100) if moving.endswith(".txt") else (100, 200):
        if not (source / f"iter_{step}.pt").exists():
            torch.save(trainers_file(step), source / f"iter_{step}.pt")
        time.sleep(0.02)
        if moving.endswith(".txt"):
            (source / moving).write_text(f"iter_{step}.pt")
        else:
            torch.save(trainers_file(step), source / moving)
        sk.copy(source, path)
        assert tree(path) == tree(source)
        assert sk.read(path)["global_step"] == step


def test_what_cannot_be_copied_is_named(tmp_path, path):
    source = tmp_path / "source"
    source.mkdir()
    for step in 10, 20:
        torch.save(trainers_file(step), source / f"iter_{step}.pt")
    os.truncate(source / "iter_20.pt", 500)
    os.mkfifo(source / "pipe")
    os.symlink("nowhere", source / "link")
    with pytest.warns(sk.CheckpointWarning, match="is left out|'iter_20.pt' is copied as it is"):
        report = sk.copy(source, path)
    assert (report.checkpoints, len(report.warnings)) == (2, 3)
    assert sorted(os.listdir(path)) == ["iter_10.pt", "iter_20.pt"]
